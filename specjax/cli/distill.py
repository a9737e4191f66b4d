"""`specjax distill`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from specjax.cli import flags
from specjax.cli.cluster import Cluster
from specjax.cli.flags import flag
from specjax.cli.output import print_json

FORMAT_VERSION = 1

_SCALED = "by the budget and the device"


@flags.grouped()
def distill(
    context: typer.Context,
    cluster: Cluster,
    target: flags.Target,
    out: Annotated[Path, typer.Option(help="A new folder, or that of the run to resume.")],
    draft: Annotated[
        str | None, flag("Models", "The model or head to train. With --layers, the target will do.")
    ] = None,
    head: Annotated[
        bool, flag("Models", "With no --draft, train a new EAGLE-3 head.", name="--head")
    ] = False,
    head_type: Annotated[
        str | None, flag("Models", "Or a new head of this kind: eagle3, dflash or dspark.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="A budget of updates.")] = None,
    minutes: Annotated[
        float | None, typer.Option(help="Or a budget for the whole run.", show_default="30")
    ] = None,
    as_json: flags.Json = False,
    tensorboard: Annotated[Path | None, typer.Option(help="Also log to this folder.")] = None,
    mesh: flags.Mesh = None,
    quantize: Annotated[
        str | None, flag("Models", "Load the target as int8 or int4, to write data sooner.")
    ] = None,
    layers: Annotated[int | None, flag("Models", "Cut the draft to this many layers.")] = None,
    vocab: Annotated[int | None, flag("Models", "Draft only this many tokens.")] = None,
    head_layers: Annotated[int | None, flag("Models", "The layers of a new block drafter.")] = None,
    prompts: Annotated[Path | None, flag("Data", "Without it, the target writes its own.")] = None,
    field: Annotated[str | None, flag("Data", "The field that holds each prompt.")] = None,
    raw: flags.Raw = False,
    template_args: flags.TemplateArgs = None,
    allow_special: flags.AllowSpecial = False,
    data: Annotated[
        str | None, flag("Data", "Who writes the responses: target, draft, mix or text.", "target")
    ] = None,
    temperature: Annotated[float | None, flag("Data", "The one you will decode at.", 1.0)] = None,
    max_new_tokens: Annotated[int | None, flag("Data", "The longest response.", 128)] = None,
    held_out: Annotated[int | None, flag("Data", "Prompts kept for measuring.", _SCALED)] = None,
    epochs: Annotated[float | None, flag("Data", "Uses of each response, with --steps.", 2)] = None,
    shard_size: Annotated[int | None, flag("Data", "Responses in each cached file.")] = None,
    top_logprobs: Annotated[int | None, flag("Data", "Scores kept for a token.", 128)] = None,
    speculate: Annotated[bool | None, flag("Data", "Write with the draft's help.", _SCALED)] = None,
    cache: Annotated[Path | None, flag("Data", "The folder for the target's work.")] = None,
    cache_limit: Annotated[float, flag("Data", "In GB. 0 scores online.", 10)] = 10.0,
    loss: Annotated[
        str | None, flag("Training", "kl, reverse-kl, js, tv, log-alpha, hybrid or dspark.", "js")
    ] = None,
    learning_rate: Annotated[float | None, flag("Training", "At its peak.", _SCALED)] = None,
    part: Annotated[
        str | None, flag("Training", "all, adapters, last-layers or norms.", _SCALED)
    ] = None,
    optimizer: Annotated[str | None, flag("Training", "adam or muon.", _SCALED)] = None,
    unroll: Annotated[
        int | None, flag("Training", "Slots that a head trains.", "by its type")
    ] = None,
    anchors: Annotated[int | None, flag("Training", "A block drafter's blocks in a row.")] = None,
    seed: Annotated[int | None, flag("Training", "Orders the data.", 0)] = None,
    sequence_length: Annotated[int | None, flag("Training", "Tokens in a row.", 512)] = None,
    batch_size: Annotated[int | None, flag("Training", "Rows in one pass.")] = None,
    accumulate: Annotated[int | None, flag("Training", "Passes in one update.", 1)] = None,
    compute_dtype: Annotated[str | None, flag("Training", "float32 or bfloat16.")] = None,
    remat: Annotated[bool | None, flag("Training", "Recompute layers, to save memory.")] = None,
) -> None:
    """Train a draft to agree with its target. The same command again resumes."""
    from specjax.distill import train  # slow to import
    from specjax.distill.advice import Verdict, describe_speed, judge

    given = {n: v for n, v in context.params.items() if n not in ("as_json", *asdict(cluster))}
    with cluster.joined(mesh) as devices:
        given |= {"mesh": devices, "template_args": flags.template_args(template_args)}
        result = train(**given)
        if as_json:
            return print_json({"version": FORMAT_VERSION, "out": str(out), **asdict(result)})
        if is_cut := bool(draft and (layers or vocab)):
            print(f"Cut down, the draft began training at {result.held_out_alpha_start:.3f}.")
        if result.held_out_slots:
            by_slot = {"training": result.held_out_slots, "decoding": result.decoded_slots}
            for name, slots in by_slot.items():
                print(f"By slot, in {name}: {', '.join(f'{share:.3f}' for share in slots)}")
        print(
            f"Acceptance {result.alpha_before:.3f} before, {result.alpha_after:.3f} after "
            f"{result.steps} steps and {result.seconds / 60:.1f} minutes."
        )
        print(describe_speed(result))
        verdict = judge(result, is_cut)
        print(f"Use it with --draft {out}" if verdict is Verdict.BETTER else verdict.value)
        if verdict is Verdict.UNSURE:
            rival = () if draft in (None, target) else ("--draft", str(draft))
            print(shlex.join(["specjax", "plan", "--target", target, *rival, "--draft", str(out)]))
