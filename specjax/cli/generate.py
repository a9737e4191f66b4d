"""`specjax generate`."""

from dataclasses import asdict
from typing import Annotated

import typer

import specjax
from specjax.cli import flags
from specjax.cli.output import note, print_json, share, verdict
from specjax.cli.pair import Pair
from specjax.measure.comparison import Comparison, compare
from specjax.sampling import DEFAULT_NUM_DRAFT

FORMAT_VERSION = 1


def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="A message, or with --raw the text to continue.")],
    target: flags.Target,
    draft: flags.Draft = None,
    with_plain: Annotated[
        bool, typer.Option("--compare", help="Also decode without the draft, and compare.")
    ] = False,
    raw: flags.Raw = False,
    as_json: flags.Json = False,
    num_draft: flags.NumDraft = DEFAULT_NUM_DRAFT,
    verifier: flags.Verifier = "block",
    max_new_tokens: flags.MaxNewTokens = 256,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    stop_tokens: flags.StopTokens = None,
    seed: flags.Seed = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = "none",
    draft_quantize: flags.DraftQuantize = "auto",
    backend: flags.Backend = None,
) -> None:
    """Complete a prompt, and say how fast it went."""
    if with_plain and draft is None:
        raise specjax.OptionError("--compare needs a --draft to compare with plain decoding.")
    options = flags.decoding(context.params)
    pair = Pair.open(**flags.models(context.params))
    pair.check(options)
    tokens = pair.encode(prompt, raw)
    model, small = pair.load(len(tokens) + max_new_tokens)

    for piece in specjax.stream(model, tokens, draft=small, **options):
        if not as_json:
            print(piece.text, end="\n\n" if piece.completion else "", flush=True)
    out = piece.completion
    assert out is not None
    comparison = None
    if with_plain:
        note("Decoding again, without the draft.")
        comparison = compare([(specjax.generate(model, tokens, **options), out)], temperature == 0)
    if as_json:
        document = {"version": FORMAT_VERSION, **asdict(out), "stats": out.stats.as_dict()}
        print_json(document | (comparison.as_dict() if comparison else {}))
    else:
        for label, value in _summary(out, comparison).items():
            print(f"{label:<18}{value}")


def _summary(out: specjax.Completion, comparison: Comparison | None) -> dict[str, str]:
    stats = out.stats
    lines = {"tokens": f"{stats.new_tokens} ({out.finish_reason})"}
    if stats.drafted:
        lines["acceptance"] = share(stats.alpha)
        lines["drafts kept"] = f"{stats.accepted} of {stats.drafted}"
        lines["tokens per round"] = f"{stats.tokens_per_round:.2f}"
    lines["first token"] = (
        f"{stats.time_to_first_token:.2f} s, after {stats.compile_seconds:.1f} s compiling"
    )
    lines["speed"] = f"{stats.tokens_per_second:.1f} tokens/s"
    if comparison:
        lines["plain decoding"] = f"{comparison.plain.tokens_per_second:.1f} tokens/s"
        lines["speed-up"] = f"{comparison.speedup:.2f}x"
        sampled = "not expected: sampled texts share their distribution, not their tokens"
        lines["texts match"] = (
            sampled if comparison.identical is None else verdict(comparison.identical)
        )
    return lines
