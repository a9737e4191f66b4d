"""From the evidence for one claimed sampler to a verdict, in plain words."""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np
import scipy

from specjax.measure.auditing import checks, support
from specjax.measure.auditing.claims import Claim, Sampler
from specjax.measure.auditing.fitting import Fit, best_fit
from specjax.measure.auditing.ladder import NOISE, Ladder, join
from specjax.text.tokenizer import Tokenizer

Verdict = Literal["consistent", "inconsistent", "inconclusive"]

_FITTED = 5000
"""Tokens that are kept for the fit."""
_LEAST, _RESOLUTION = 1000, 0.3
"""To pass, a sample needs this many tokens, and must show a temperature off by this share."""
_LEAST_FORCED = 300
"""Or this many, where the claim leaves little choice."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One test. `observed` and `expected` are for each token."""

    name: str
    observed: float
    expected: float
    p_value: float
    flagged: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class Part:
    """The completions that claim one temperature and set of filters."""

    claimed: dict[str, float] | None
    """None for all the sampled completions together."""
    completions: int
    tokens: int
    verdict: Verdict
    cause: str
    findings: list[Finding]
    resolution: float | None
    """The share by which a temperature could be off and show 9 times in 10."""
    fitted: dict[str, Any] | None
    bands: list[dict[str, Any]]
    margins: list[float]
    """Under a greedy claim, how far each token that is not the argmax was below it, in logits."""


@dataclass
class Tally:
    """The evidence so far. Most of it is sums, since the distributions would not fit in memory."""

    sampler: Sampler | None
    completions: int = 0
    tokens: int = 0
    from_text: bool = False
    totals: Any = None
    ladders: list[Ladder] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)

    def add(self, totals: tuple[checks.Sums, support.Strays], ladder: Ladder) -> None:
        if self.sampler and self.tokens < _FITTED:
            self.ladders.append(ladder)
        if self.sampler and not self.sampler.temperature:
            self.margins += (-ladder.at_chosen(ladder.gaps)[ladder.chosen > 0]).tolist()
        self.completions, self.tokens = self.completions + 1, self.tokens + len(ladder.chosen)
        self.totals = jax.tree.map(np.add, self.totals, totals) if self.totals else totals


def weigh(
    claim: Claim, ladder: Ladder, tokenizer: Tokenizer | None
) -> tuple[tuple[checks.Sums, support.Strays], Ladder]:
    """One completion's evidence, as `Tally.add` takes it."""
    strays = support.strays(claim, ladder, ladder.bounds(claim.sampler)[1], tokenizer)
    ladder = checks.usable(claim, ladder)
    sums = checks.sums(ladder, claim.sampler, claim.from_text, 2 * bool(claim.request.stop))
    return (sums, strays), ladder


def flags(sums: checks.Sums, strays: support.Strays, level: float) -> tuple[Any, Any]:
    """The p-values of the strays, the surprise, the confidence and the ranks, and which are too
    small. Each has a quarter of the level."""
    surprise, confidence, *ranks = sums.p_values
    p_values = np.array([strays.p_value, surprise, confidence, min(1, len(ranks) * min(ranks))])
    return p_values, p_values < level / len(p_values)


def judge(tally: Tally, level: float) -> Part:
    sums, strays = tally.totals
    findings = _findings(tally, level)
    flagged = any(finding.flagged for finding in findings)
    needed = scipy.special.ndtri(0.9) - scipy.special.ndtri(level / 8) + sums.slack
    resolution = float(needed / sums.spread[0]) if sums.tokens else None
    forced = strays.judged >= max(_LEAST_FORCED, 3 * sums.tokens)
    enough = forced or (tally.tokens >= _LEAST and (resolution or np.inf) <= _RESOLUTION)
    ladder = join(tally.ladders).select(slice(_FITTED)) if tally.ladders else None
    fit = best_fit(ladder) if ladder and tally.tokens and (sums.tokens or flagged) else None
    cause = "" if enough else "There is too little to tell. Give some thousands of tokens, or ids."
    return Part(
        claimed=tally.sampler and tally.sampler._asdict(),
        completions=tally.completions,
        tokens=tally.tokens,
        verdict="inconsistent" if flagged else "consistent" if enough else "inconclusive",
        cause=_cause(tally, ladder, fit, level) if flagged else cause,
        findings=findings,
        resolution=resolution,
        fitted=fit and fit.sampler._asdict() | {"temperature_last": fit.temperature_last},
        bands=_bands(sums),
        margins=tally.margins,
    )


def _findings(tally: Tally, level: float) -> list[Finding]:
    sums, strays = tally.totals
    p_values, flagged = flags(sums, strays, level)
    seen, due = sums.observed, sums.expected
    size, worst = max(sums.tokens, 1), 2 + sums.p_values[2:].argmin()
    rows = [("impossible", strays.found[0] / max(strays.judged, 1), 0, _strays_text(tally))]
    if sums.tokens:
        surprise = (
            f"The text is {'likelier' if seen[0] < due[0] else 'less likely'} than the reference's "
            f"own by {abs(seen[0] - due[0]) / size:.3f} ± {sums.spread[0] / size:.3f} nats a token."
        )
        confidence = (
            f"A token's probability averages {seen[1] / size:.3f} ± {sums.spread[1] / size:.3f}, "
            f"against {due[1] / size:.3f}."
        )
        ranks = f"{_place(checks.NAMES[worst])} {seen[worst]:.0f}, against {due[worst]:.0f}."
        texts = {
            "likelihood": (0, surprise),
            "confidence": (1, confidence),
            "ranks": (worst, ranks),
        }
        rows += [(n, seen[i] / size, due[i] / size, text) for n, (i, text) in texts.items()]
    return [
        Finding(
            name=name,
            observed=float(observed),
            expected=float(expected),
            p_value=float(p_values[i]),
            flagged=bool(flagged[i]),
            text=text,
        )
        for i, (name, observed, expected, text) in enumerate(rows)
    ]


def _strays_text(tally: Tally) -> str:
    strays = tally.totals[1]
    text = f"{strays.found[0]} of {strays.judged} tokens are out of the claimed settings' reach."
    if not tally.margins:
        return text
    return (
        f"{text} {len(tally.margins)} are not the argmax, by a median of "
        f"{np.median(tally.margins):.2f} logits and at most {max(tally.margins):.2f}; "
        f"rounding explains a few, of up to {NOISE}."
    )


def _place(check: str) -> str:
    if check in checks.BANDS:
        return f"Tokens with {check} of p on likelier ones number"
    if check == "beyond 40":
        return "Tokens ranked below 40 number"
    return f"Runners-up in the {check}, weighted by how unlikely they are, come to"


def _bands(sums: checks.Sums) -> list[dict[str, Any]]:
    rows = zip(checks.NAMES, sums.observed, sums.expected, sums.spread, strict=True)
    return [
        {"band": name, "observed": float(seen), "expected": float(due), "spread": float(spread)}
        for name, seen, due, spread in rows
        if name in checks.BANDS and sums.tokens
    ]


def _cause(tally: Tally, ladder: Ladder | None, fit: Fit | None, level: float) -> str:
    if tally.sampler is None or ladder is None or fit is None:
        return "Taken together, the completions do not fit their settings."
    sums, strays = tally.totals
    if _explains(ladder, fit, tally.from_text, level):
        return _settings(tally, ladder, fit)
    if strays.found[0] > strays.judged / 3 or sums.observed[0] > sums.expected[0] + sums.tokens:
        return "Most likely another model, prompt or chat template: the text is far from expected."
    if not tally.sampler.temperature:
        return "A lossy verifier, a penalty that was not claimed, or other or quantised weights."
    z = dict(zip(checks.NAMES, sums.z, strict=True))
    if max(z["top 3"], z["top 10"]) > 0 >= z["beyond 40"]:
        return (
            "Most likely a lossy verifier: unlikely runners-up are too common and the far tail is "
            "not, which no temperature or filter explains."
        )
    return (
        "Most likely other weights (quantised, or another model), a lossy verifier, or a prompt "
        "or penalty that was not claimed: no temperature or filter explains it."
    )


def _explains(ladder: Ladder, fit: Fit, from_text: bool, level: float) -> bool:
    """Whether the tokens would pass under the fitted settings."""
    possible, sums = ladder.bounds(fit.sampler)[1], checks.sums(ladder, fit.sampler, from_text)
    outside = (ladder.at_chosen(ladder.gaps) < possible).mean()
    return bool(sums.tokens and outside < 0.005 and sums.p_values.min() > level / len(checks.NAMES))


def _settings(tally: Tally, ladder: Ladder, fit: Fit) -> str:
    assert tally.sampler is not None
    text = f"Other sampling settings: the text fits {fit.sampler}, not {tally.sampler}."
    if fit.sampler == Sampler(fit.sampler.temperature):
        warmer = 0 < fit.sampler.temperature - tally.sampler.temperature < 0.15
        return text + " So slight a rise can also be a lossy verifier, or other weights." * warmer
    weights = ladder.weights(1.0 if fit.temperature_last else fit.sampler.temperature)
    before = (weights.cumsum(-1) - weights) / weights.sum(-1, keepdims=True)
    rank, mass, gap = map(ladder.at_chosen, (ladder.above, before, ladder.gaps))
    ratio = np.exp(gap / (1.0 if fit.temperature_last else fit.sampler.temperature))
    return (
        f"{text} Its tail is cut off, and one filter can hide a looser one: 999 tokens in 1,000 "
        f"would pass top_k {np.quantile(rank, 0.999, method='higher') + 1:.0f}, top_p "
        f"{np.quantile(mass, 0.999):.2f} and min_p {np.quantile(ratio, 0.001):.2g}."
    )
