"""`specjax.audit`: from records of completions to a verdict."""

from collections.abc import Iterable, Sequence

from specjax.errors import OptionError
from specjax.measure.auditing.binning import BinnedLogits, bin_logits
from specjax.measure.auditing.claims import Claim, Sampler, read_claims
from specjax.measure.auditing.findings import Tally, assess, score_completion
from specjax.measure.auditing.records import Source, read_records
from specjax.measure.auditing.report import Audit
from specjax.measure.auditing.validity import Validity, validity
from specjax.models import Model, Target, as_target

LEVEL = 0.01
"""The default chance of a false alarm. It is a conventional significance level."""
_UNREPEATABLE = 1e-6
"""A completion less likely than this does not come twice by chance."""


def audit(target: Model, records: Source, *, level: float = LEVEL) -> Audit:
    """Tests whether completions were sampled from `target` with the settings that they claim.

    One teacher-forced pass gives the target's distribution p at every token. The tests look for
    tokens that the settings exclude, and compare the tokens' surprise, probability and ranks with
    those of p's own samples. A pass takes at least 1,000 tokens, or 300 greedy ones.

    Args:
        target: The model that the completions are said to come from, from `load`.
        records: A JSON Lines file or a list of dicts. Each has `prompt` or `messages`,
            `completion` or `tokens`, and the options of `generate` that are claimed. An option
            that is absent is off, which for the temperature means 1.
        level: An upper bound on the chance that honest completions are called inconsistent.

    Returns:
        An `Audit`, with the verdict, its likely cause and the result of each test.

    Raises:
        PromptError: There are no records, or one is malformed or longer than the context.
        OptionError: `level` is not between 0 and 1, or a record claims an option that is out of
            range or that the audit cannot model.
        NumericalError: The target's logits are NaN or infinite.

    Examples:
        Eight honest tokens are too few to pass, but one token that the claim bans fails it.

        >>> import specjax
        >>> target = specjax.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        >>> out = specjax.generate(target, "Once upon a time", max_new_tokens=8)
        >>> record = {"prompt": "Once upon a time", "tokens": out.tokens, "temperature": 0}
        >>> specjax.audit(target, [record]).verdict
        'inconclusive'
        >>> banned = {"logit_bias": {out.tokens[0]: -float("inf")}}
        >>> specjax.audit(target, [record | banned]).verdict
        'inconsistent'
    """
    check_level(level)
    model, entries = as_target(target), read_records(records)
    shares = validity(entries)
    return audit_claims(model, read_claims(model, entries), len(entries), level, shares)


def check_level(level: float) -> None:
    if not isinstance(level, float) or not 0 < level < 1:
        raise OptionError(f"level is a chance, so it must be between 0 and 1, not {level!r}.")


def audit_claims(
    target: Target, claims: Iterable[Claim], total: int, level: float, shares: dict[str, Validity]
) -> Audit:
    """Tests each claimed sampler alone and, if there are several, pooled. They share the level.

    `total` is the number of records, with those that made no claim. `target` is used only if
    there is a claim.
    """
    tallies: dict[Sampler, Tally] = {}
    pooled, seen, read, repeats = Tally(None), set(), [], 0
    for claim in claims:
        read.append(claim)
        if not len(claim.tokens):
            continue
        totals, logits = score_completion(claim, bin_logits(target, claim), target.tokenizer)
        identity = claim.sampler, claim.request.tokens.tobytes(), claim.tokens.tobytes()
        if identity in seen and _is_copy(claim, logits):
            repeats += 1
            continue
        seen.add(identity)
        tally = tallies.setdefault(claim.sampler, Tally(claim.sampler))
        tally.add(totals, logits)
        tally.from_text |= claim.from_text
        if claim.sampler.temperature:
            pooled.add(totals, logits)
    several = sum(sampler.temperature > 0 for sampler in tallies) > 1
    every = [*tallies.values(), *[pooled] * several]
    parts = [assess(tally, level / len(every)) for tally in every]
    return Audit(parts=parts, level=level, remarks=_remarks(read, repeats, total), validity=shares)


def _is_copy(claim: Claim, logits: BinnedLogits) -> bool:
    """Whether a repeat must come from a cache or a fixed seed, and so is no new evidence."""
    if not (temperature := claim.sampler.temperature):
        return True
    weights = logits.weights(temperature)
    return bool((logits.at_chosen(weights) / weights.sum(-1)).prod() < _UNREPEATABLE)


def _remarks(claims: Sequence[Claim], repeats: int, total: int) -> list[str]:
    from_text = sum(claim.from_text for claim in claims)
    counts = {
        "Completions that had a grammar or tools, and were left out": total - len(claims),
        "Completions that are empty, and were left out": sum(not len(c.tokens) for c in claims),
        "Completions that repeat another, and were left out": repeats,
        "Completions given as text, whose tokens had to be guessed": from_text,
        "Prompts in which the provider counted another number of tokens, so that it may use "
        "another template, system prompt or tokenizer": sum(c.prompt_differs for c in claims),
    }
    return [f"{what}: {count} of {total}." for what, count in counts.items() if count]
