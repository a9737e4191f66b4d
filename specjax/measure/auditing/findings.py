"""Turns the completions that claim one sampler into test results, a verdict and a likely cause."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import scipy

from specjax.measure.auditing.binning import LOGIT_NOISE, BinnedLogits
from specjax.measure.auditing.claims import Claim, Sampler
from specjax.measure.auditing.fitting import Fit, best_fit
from specjax.measure.auditing.moments import BANDS, STATISTICS, Moments, sum_moments
from specjax.measure.auditing.violations import Violations, count_violations
from specjax.text.tokenizer import Tokenizer

Verdict = Literal["consistent", "inconsistent", "inconclusive"]

_TESTS = "impossible", "likelihood", "confidence", "ranks"
_FIT_TOKENS = 5000
"""The most tokens whose logits are kept to fit settings to. It bounds time and memory."""
_MIN_TOKENS, _MAX_RESOLUTION, _POWER = 1000, 0.3, 0.9
"""To pass, a sample needs this many tokens, and must expose a temperature that is off by this share
with this probability. Otherwise a pass would say little."""
_MIN_FORCED_TOKENS, _FORCED_RATIO = 300, 3
"""A claim that leaves little choice, as a greedy one does, passes on this many tokens instead, if
they are at least this many times those that had a choice. Any departure from it shows at once."""
_STOP_TOKENS = 2
"""About how many tokens a stop string takes out of a text."""
_MAX_EXCLUDED = 0.005
"""Fitted settings explain a text only if they exclude less than this share of its tokens."""
_SLIGHT_RISE = 0.15
"""A lossy verifier or other weights can pass for a temperature that is higher by about so much."""


@dataclass(frozen=True)
class Finding:
    """The result of one test.

    Attributes:
        name: "impossible", "likelihood", "confidence" or "ranks". docs/audit.md describes each.
        observed: The mean of the test's statistic over the written tokens.
        expected: Its mean over the reference's own samples.
        p_value: The chance that honest output would be at least this far off.
        flagged: Whether the p-value is below this test's share of the false-alarm level.
        text: The result in words.
    """

    name: str
    observed: float
    expected: float
    p_value: float
    flagged: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class Part:
    """The verdict on the completions that claim one temperature and one set of filters.

    Attributes:
        claimed: The claimed settings, or None for the part that pools all sampled completions.
        completions: The number of completions that were tested.
        tokens: The number of their tokens.
        verdict: "consistent", "inconsistent" or "inconclusive".
        cause: The likely cause in words. Empty if the verdict is "consistent".
        findings: The result of each test.
        resolution: A temperature that is off by this share would be flagged 9 times in 10. None
            if no token was a matter of chance.
        fitted: The settings under which the tokens are likeliest, if any were fitted.
        bands: The observed and expected number of tokens in each band of cumulative probability.
        margins: Under a greedy claim, how many logits below the argmax each other token was.
    """

    claimed: dict[str, float] | None
    completions: int
    tokens: int
    verdict: Verdict
    cause: str
    findings: list[Finding]
    resolution: float | None
    fitted: dict[str, Any] | None
    bands: list[dict[str, Any]]
    margins: list[float]


class Totals(NamedTuple):
    """All that the tests need to know of some completions."""

    moments: Moments
    violations: Violations

    @property
    def p_values(self) -> dict[str, float]:
        """Each test's p-value. "ranks" takes its worst statistic, with a Bonferroni correction."""
        surprise, confidence, *ranks = self.moments.p_values.tolist()
        found = self.violations.p_value, surprise, confidence, min(1.0, len(ranks) * min(ranks))
        return dict(zip(_TESTS, found, strict=True))

    def failed(self, level: float) -> list[str]:
        """The names of the tests that fail, when each has an equal share of the level."""
        return [name for name, p_value in self.p_values.items() if p_value < level / len(_TESTS)]


def add_up(totals: Sequence[Totals]) -> Totals:
    return jax.tree.map(lambda *leaves: sum(leaves), *totals)


@dataclass
class Tally:
    """The completions so far of one sampler, or of all. It keeps sums, as logits would not fit."""

    sampler: Sampler | None
    totals: list[Totals] = field(default_factory=list)
    """One entry for each completion."""
    tokens: int = 0
    from_text: bool = False
    logits: list[BinnedLogits] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)

    def add(self, totals: Totals, logits: BinnedLogits) -> None:
        if self.sampler and self.tokens < _FIT_TOKENS:
            self.logits.append(logits)
        if self.sampler and not self.sampler.temperature:
            self.margins += (-logits.at_chosen(logits.gaps)[logits.chosen > 0]).tolist()
        self.totals.append(totals)
        self.tokens += len(logits.chosen)


def score_completion(
    claim: Claim, logits: BinnedLogits, tokenizer: Tokenizer | None
) -> tuple[Totals, BinnedLogits]:
    """One completion's totals and the logits of its usable tokens, as `Tally.add` takes them."""
    usable = ~logits.at_chosen(logits.is_end)
    usable[:1] &= not claim.from_text  # providers trim the start of a text
    kept, cut = logits.select(usable), _STOP_TOKENS * bool(claim.request.stop)
    moments = sum_moments(kept, claim.sampler, claim.from_text, cut)
    return Totals(moments, count_violations(claim, logits, tokenizer)), kept


def assess(tally: Tally, level: float) -> Part:
    """Runs the tests on a tally, with a chance of at most `level` of a false alarm."""
    moments, violations = totals = add_up(tally.totals)
    failed = totals.failed(level)
    z_needed = scipy.special.ndtri(_POWER) - scipy.special.ndtri(level / len(_TESTS) / 2)
    resolution = float((z_needed + moments.slack) / moments.std[0]) if moments.tokens else None
    forced = violations.tested >= max(_MIN_FORCED_TOKENS, _FORCED_RATIO * moments.tokens)
    enough = forced or (tally.tokens >= _MIN_TOKENS and (resolution or np.inf) <= _MAX_RESOLUTION)
    cause = "" if enough else "There is too little to tell. Give some thousands of tokens, or ids."
    fit = None
    if tally.sampler and tally.tokens and (moments.tokens or failed):
        logits = jax.tree.map(lambda *parts: np.concatenate(parts)[:_FIT_TOKENS], *tally.logits)
        fit = best_fit(logits)
        if failed and _explains(fit, logits, tally.from_text, level):
            cause = _describe_fit(fit, logits, tally.sampler)
        elif failed:
            cause = _guess_cause(totals, greedy=not tally.sampler.temperature)
    elif failed:
        cause = "Taken together, the completions do not fit their settings."
    return Part(
        claimed=tally.sampler and tally.sampler._asdict(),
        completions=len(tally.totals),
        tokens=tally.tokens,
        verdict="inconsistent" if failed else "consistent" if enough else "inconclusive",
        cause=cause,
        findings=_findings(totals, tally.margins, failed),
        resolution=resolution,
        fitted=fit and fit.sampler._asdict() | {"temperature_last": fit.temperature_last},
        bands=_bands(moments),
        margins=tally.margins,
    )


def _findings(totals: Totals, margins: list[float], failed: list[str]) -> list[Finding]:
    def finding(name: str, seen: float, mean: float, text: str) -> Finding:
        return Finding(name, float(seen), float(mean), totals.p_values[name], name in failed, text)

    moments, tested, excluded = totals.moments, totals.violations.tested, totals.violations.found[0]
    text = f"{excluded} of {tested} tokens are out of the claimed settings' reach."
    if margins:
        text += (
            f" {len(margins)} are not the argmax, by a median of {np.median(margins):.2f} logits "
            f"and at most {max(margins):.2f}; rounding explains a few, of up to {LOGIT_NOISE}."
        )
    impossible = finding("impossible", excluded / max(tested, 1), 0, text)
    if not moments.tokens:
        return [impossible]
    seen, mean, std = np.array([moments.observed, moments.expected, moments.std]) / moments.tokens
    worst = 2 + moments.p_values[2:].argmin()  # the first two have tests of their own
    likelihood = (
        f"The text is {'likelier' if seen[0] < mean[0] else 'less likely'} than the reference's "
        f"own by {abs(seen[0] - mean[0]):.3f} ± {std[0]:.3f} nats a token."
    )
    prob = f"A token's probability averages {seen[1]:.3f} ± {std[1]:.3f}, against {mean[1]:.3f}."
    counts = f"{moments.observed[worst]:.0f}, against {moments.expected[worst]:.0f}."
    return [
        impossible,
        finding("likelihood", seen[0], mean[0], likelihood),
        finding("confidence", seen[1], mean[1], prob),
        finding("ranks", seen[worst], mean[worst], f"{_subject(STATISTICS[worst])} {counts}"),
    ]


def _subject(statistic: str) -> str:
    if statistic in BANDS:
        return f"Tokens with {statistic} of p on likelier ones number"
    if statistic == "beyond 40":
        return "Tokens ranked below 40 number"
    return f"Runners-up in the {statistic}, weighted by how unlikely they are, come to"


def _bands(moments: Moments) -> list[dict[str, Any]]:
    columns = zip(STATISTICS, moments.observed, moments.expected, moments.std, strict=True)
    return [
        {"band": name, "observed": float(seen), "expected": float(mean), "spread": float(std)}
        for name, seen, mean, std in columns
        if name in BANDS and moments.tokens
    ]


def _guess_cause(totals: Totals, greedy: bool) -> str:
    """The likeliest cause of a failure that no temperature or filter explains."""
    moments, violations = totals
    over_a_nat_a_token = moments.observed[0] > moments.expected[0] + moments.tokens
    if violations.found[0] > violations.tested / 3 or over_a_nat_a_token:
        return "Most likely another model, prompt or chat template: the text is far from expected."
    if greedy:
        return "A lossy verifier, a penalty that was not claimed, or other or quantised weights."
    z = dict(zip(STATISTICS, moments.z, strict=True))
    if max(z["top 3"], z["top 10"]) > 0 >= z["beyond 40"]:
        return (
            "Most likely a lossy verifier: unlikely runners-up are too common and the far tail is "
            "not, which no temperature or filter explains."
        )
    return (
        "Most likely other weights (quantised, or another model), a lossy verifier, or a prompt "
        "or penalty that was not claimed: no temperature or filter explains it."
    )


def _explains(fit: Fit, logits: BinnedLogits, from_text: bool, level: float) -> bool:
    """Whether the tokens would pass under the fitted settings."""
    moments = sum_moments(logits, fit.sampler, from_text)
    excluded = (logits.at_chosen(logits.gaps) < logits.bounds(fit.sampler)[1]).mean()
    passes = moments.p_values.min() > level / len(STATISTICS)
    return bool(moments.tokens and excluded < _MAX_EXCLUDED and passes)


def _describe_fit(fit: Fit, logits: BinnedLogits, claimed: Sampler) -> str:
    text = f"Other sampling settings: the text fits {fit.sampler}, not {claimed}."
    if fit.sampler == Sampler(fit.sampler.temperature):
        warmer = 0 < fit.sampler.temperature - claimed.temperature < _SLIGHT_RISE
        return text + " So slight a rise can also be a lossy verifier, or other weights." * warmer
    weights = logits.weights(fit.filtered_at)
    before = (weights.cumsum(-1) - weights) / weights.sum(-1, keepdims=True)
    rank, mass, gap = map(logits.at_chosen, (logits.ranks, before, logits.gaps))
    ratio = np.exp(gap / fit.filtered_at)
    return (
        f"{text} Its tail is cut off, and one filter can hide a looser one: 999 tokens in 1,000 "
        f"would pass top_k {np.quantile(rank, 0.999, method='higher') + 1:.0f}, top_p "
        f"{np.quantile(mass, 0.999):.2f} and min_p {np.quantile(ratio, 0.001):.2g}."
    )
