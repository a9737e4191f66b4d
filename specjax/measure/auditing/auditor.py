"""The audit, from records to a report."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from specjax.decode.parts import check_target
from specjax.errors import OptionError
from specjax.measure.auditing.claims import Claim, Sampler, read_claims
from specjax.measure.auditing.findings import Tally, judge, weigh
from specjax.measure.auditing.ladder import Ladder, climb
from specjax.measure.auditing.records import Source, read_records
from specjax.measure.auditing.report import Audit
from specjax.measure.auditing.validity import validity
from specjax.models import Model

LEVEL = 0.01

_UNREPEATABLE = 1e-6
"""A completion less likely than this does not come twice by chance."""


def audit(target: Model, records: Source, *, level: float = LEVEL) -> Audit:
    """Tests whether completions were sampled from `target` with the settings that they claim.

    Args:
        target: The reference, from `load`.
        records: A file or a list of dicts, each with `prompt` or `messages`, `completion` or
            `tokens`, and the options of `generate` that are claimed. One that is absent is off,
            which for the temperature is 1.
        level: The most that the chance of a false alarm may be.
    """
    check_target(target)
    check_level(level)
    entries = read_records(records)
    shares = validity(entries)
    found = examine(target, read_claims(target, entries), len(entries), level)
    return replace(found, validity=shares)


def check_level(level: float) -> None:
    if not isinstance(level, float) or not 0 < level < 1:
        raise OptionError(f"level is a chance, so it must be between 0 and 1, not {level!r}.")


def examine(target: Model, claims: Iterable[Claim], total: int, level: float) -> Audit:
    """Each claimed sampler is judged alone, and several also together. They share the level."""
    tallies: dict[Sampler, Tally] = {}
    pooled, seen, read, repeats = Tally(None), set(), [], 0
    for claim in claims:
        read.append(claim)
        if not len(claim.tokens):
            continue
        totals, ladder = weigh(claim, climb(target, claim), getattr(target, "tokenizer", None))
        identity = claim.sampler, claim.request.tokens.tobytes(), claim.tokens.tobytes()
        if identity in seen and _copied(claim, ladder):
            repeats += 1
            continue
        seen.add(identity)
        tally = tallies.setdefault(claim.sampler, Tally(claim.sampler))
        tally.add(totals, ladder)
        tally.from_text |= claim.from_text
        if claim.sampler.temperature:
            pooled.add(totals, ladder)
    several = sum(sampler.temperature > 0 for sampler in tallies) > 1
    every = [*tallies.values(), *[pooled] * several]
    parts = [judge(tally, level / len(every)) for tally in every]
    return Audit(parts=parts, level=level, remarks=_remarks(read, repeats, total))


def _copied(claim: Claim, ladder: Ladder) -> bool:
    """Whether a repeat must come from a cache or a fixed seed, and so is no new evidence."""
    if not (temperature := claim.sampler.temperature):
        return True
    weights = ladder.weights(temperature)
    return bool((ladder.at_chosen(weights) / weights.sum(-1)).prod() < _UNREPEATABLE)


def _remarks(claims: Sequence[Claim], repeats: int, total: int) -> list[str]:
    counts: dict[str, Any] = {
        "Completions that had a grammar or tools, and were left out": total - len(claims),
        "Completions that are empty, and were left out": sum(not len(c.tokens) for c in claims),
        "Completions that repeat another, and were left out": repeats,
        "Completions given as text, whose tokens had to be guessed": sum(
            claim.from_text for claim in claims
        ),
        "Prompts in which the provider counted another number of tokens, so that it may use "
        "another template, system prompt or tokenizer": sum(c.other_prompt for c in claims),
    }
    return [f"{what}: {count} of {total}." for what, count in counts.items() if count]
