"""An audit's results as lines of text."""

import textwrap
from collections.abc import Iterator
from typing import Any

from specjax.measure.auditing.claims import Sampler
from specjax.measure.auditing.report import LIMITS, Audit, title
from specjax.measure.auditing.validity import Validity


def validity_lines(shares: dict[str, Validity]) -> Iterator[str]:
    for kind, found in shares.items():
        cut = f"; {found.cut_off} of the rest ran into the budget" if found.cut_off else ""
        counts = f"{found.valid} of {found.total} ({found.share:.1%})"
        yield f"Valid {kind.replace('_', ' ')}: {counts}{cut}."
        yield from (f"  {fault}" for fault in found.faults)


def speed_lines(rates: list[dict[str, Any]]) -> list[str]:
    def speed(rate: dict[str, Any]) -> str:
        if rate["tokens_per_second"] is None:
            return f"{rate['characters_per_second']:.0f} characters/s (it counts no tokens)"
        error = "" if rate["error"] is None else f" ± {rate['error']:.1f}"
        return f"{rate['tokens_per_second']:.1f}{error} tokens/s"

    return [
        f"At temperature {r['temperature']:g}: {speed(r)}, over {r['requests']} requests."
        for r in rates
    ]


def verdict_lines(found: Audit) -> list[str]:
    def wrapped(text: str, lead: str = "") -> str:
        return textwrap.fill(text, 100, initial_indent=lead, subsequent_indent=" " * len(lead))

    lines = []
    for part in found.parts:
        sizes = f"{part.tokens} tokens of {part.completions} completions"
        lines += [f"{title(part)}: {part.verdict}, on {sizes}."]
        for finding in part.findings:
            lead = f"  {'FAIL' if finding.flagged else 'ok':<5}{finding.name:<12}"
            lines += [wrapped(f"{finding.text} (p = {finding.p_value:.2g})", lead)]
        if part.fitted:
            lines += [f"  Best fit: {Sampler(*(part.fitted[name] for name in Sampler._fields))}."]
        if part.resolution and part.verdict == "consistent":
            lines += [f"  A temperature off by {part.resolution:.0%} would have shown."]
        lines += [wrapped(part.cause, "  ")] * (len(found.parts) > 1 and bool(part.cause)) + [""]
    verdict = f"Verdict: {found.verdict}, at a false-alarm level of {100 * found.level:g}%."
    return [*lines, *map(wrapped, [*found.remarks, f"{verdict} {found.cause}", LIMITS])]
