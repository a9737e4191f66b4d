"""The flags that the commands share."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option
from typer.models import OptionInfo

from specjax.errors import OptionError
from specjax.files import read_json
from specjax.generation.policies import POLICIES
from specjax.generation.settings import default_num_draft
from specjax.ops.formats import FORMATS


def flag(panel: str, text: str, default: object = None, name: str = "", **more: Any) -> OptionInfo:
    """A flag in one panel of the help.

    `default` is only shown, since the library applies it. Naming a switch leaves out its --no form.
    """
    names, shown = [name] if name else [], default is None or str(default)
    return Option(*names, help=text, rich_help_panel=panel, show_default=shown, **more)


_model, _decoding = functools.partial(flag, "Models"), functools.partial(flag, "Decoding")
_chats = functools.partial(flag, "Chats")
_NUM_DRAFT_HELP = f"Tokens drafted in each round, or a policy to choose: {', '.join(POLICIES)}."
_TREE_HELP = "Check a tree of N drafts, no deeper than K. Under auto, only where it pays."
_FORMATS = ", ".join(FORMATS)
_VERIFIER_HELP = "Exact: block, rejection, coupled. Lossy: top-k:K, lenience:L, gap:D, typical:E."

Target = Annotated[str, _model("The model whose output you want: a hub id or a folder.")]
Mesh = Annotated[
    str | None, _model("Devices to split the batch and the target over: data=2,model=4.")
]
Field = Annotated[str | None, Option(help="The field that holds each prompt.")]
Prompts = Annotated[
    Path | None, Option(help="A file of prompts, such as Spec-Bench's question.jsonl.")
]
Plot = Annotated[Path | None, Option(help="A new PNG file. By default, named for the command.")]
Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template.")]
TemplateArgs = Annotated[
    str | None, _chats('For the chat template: {"enable_thinking": false}.', metavar="JSON")
]
AllowSpecial = Annotated[
    bool, _chats("Let any message spell control tokens.", name="--allow-special")
]
NumDraft = Annotated[str | None, _decoding(_NUM_DRAFT_HELP, "auto, or 4 if lossy", metavar="K")]
Tree = Annotated[int | None, _decoding(_TREE_HELP, metavar="N")]
VerifierName = Annotated[str, _decoding(_VERIFIER_HELP)]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


@dataclass(frozen=True)
class Models:
    """Which models to load, and how."""

    target: Target
    draft: Annotated[
        str | None, _model("A smaller model, an EAGLE-3 head, mtp, lookup, or MODEL+lookup.")
    ] = None
    revision: Annotated[str | None, _model("The target's branch, tag or commit.")] = None
    dtype: Annotated[
        str | None, _model("float32, bfloat16 or float16. By default each checkpoint's own.")
    ] = None
    quantize: Annotated[str, _model(f"{_FORMATS}, which changes the output, or none.")] = "none"
    draft_quantize: Annotated[
        str, _model(f"{_FORMATS}, none, or auto: int8 with the CPU kernels. Decoding stays exact.")
    ] = "auto"
    backend: Annotated[str | None, _model("auto, jax, native, or an instruction set.")] = None
    attention: Annotated[str | None, _model("xla, pallas (TPU), cudnn or hopper (GPU).")] = None
    mesh: Mesh = None
    shard_draft: Annotated[
        bool, _model("Split the draft too, in place of copying it.", name="--shard-draft")
    ] = False


@dataclass(frozen=True)
class Decoding:
    """The options of `generate`."""

    num_draft: NumDraft = None
    verifier: VerifierName = "block"
    max_new_tokens: Annotated[int, _decoding("The most tokens to generate.")] = 256
    min_new_tokens: Annotated[int, _decoding("Do not stop within this many tokens.")] = 0
    temperature: Annotated[float, _decoding("0 is greedy.")] = 0.0
    top_k: Annotated[int | None, _decoding("Sample from the k likeliest tokens.")] = None
    top_p: Annotated[float | None, _decoding("Sample from this much of the probability.")] = None
    min_p: Annotated[
        float | None, _decoding("Sample from tokens with this share of the best probability.")
    ] = None
    repetition_penalty: Annotated[
        float, _decoding("Above 1, discourages the tokens of the prompt and the output.")
    ] = 1.0
    presence_penalty: Annotated[
        float, _decoding("Taken from the logit of each token in the output.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, _decoding("Taken from a token's logit for each time it is in the output.")
    ] = 0.0
    logit_bias: Annotated[
        list[str] | None,
        _decoding("Added to a token's logit; -inf bans it. Repeatable.", metavar="ID=AMOUNT"),
    ] = None
    stop: Annotated[list[str] | None, _decoding("Text that ends the text. Repeatable.")] = None
    stop_tokens: Annotated[
        list[int] | None,
        _decoding("An id that ends the text, in place of the model's. Repeatable."),
    ] = None
    json_schema: Annotated[
        Path | None, _decoding("Write JSON that is valid against this schema.", metavar="FILE")
    ] = None
    regex: Annotated[str | None, _decoding("Write text that matches this regex.")] = None
    top_logprobs: Annotated[
        int, _decoding("Report this many likeliest tokens at each position, in JSON.")
    ] = 0
    seed: Annotated[int | None, _decoding("The same seed gives the same samples.")] = None
    template_args: TemplateArgs = None
    continue_final_message: Annotated[
        bool,
        _chats(
            "Go on from a chat's last message, the assistant's.", name="--continue-final-message"
        ),
    ] = False
    allow_special: AllowSpecial = False
    tree: Tree = None

    def options(self) -> dict[str, Any]:
        """The flags' values as keyword arguments of `specjax.generate`."""
        given = asdict(self)
        k = str(default_num_draft(given)) if self.num_draft is None else self.num_draft
        return given | {
            "num_draft": int(k) if k.isdecimal() else k,
            "logit_bias": dict(map(_bias, self.logit_bias)) if self.logit_bias else None,
            "json_schema": self.json_schema and read_json(self.json_schema),
            "template_args": template_args(self.template_args),
        }


def grouped(**defaults: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Lets a command take dataclasses, by making a flag of each of their fields.

    `defaults` replace the defaults of those fields. An argument of the command's own takes the
    place of a field of the same name.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = dict(inspect.signature(command).parameters)
        kinds = {n: cast(type, p.annotation) for n, p in own.items() if is_dataclass(p.annotation)}
        groups = {
            name: {f: p for f, p in inspect.signature(kind).parameters.items() if f not in own}
            for name, kind in kinds.items()
        }

        def run(**given: Any) -> None:
            for name, kind in kinds.items():
                given[name] = kind(**{field: given.pop(field) for field in groups[name]})
            command(**given)

        flat = [
            p.replace(kind=p.KEYWORD_ONLY, default=defaults.get(p.name, p.default))
            for name in own
            for p in groups.get(name, {name: own[name]}).values()
        ]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {p.name: p.annotation for p in flat}
        run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        return run

    return decorate


def _bias(text: str) -> tuple[int, float]:
    try:
        token, amount = text.split("=")
        return int(token), float(amount)
    except ValueError:
        raise OptionError(f"--logit-bias takes ID=AMOUNT, as in 42=-5, not {text!r}.") from None


def template_args(text: str | None) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "null"), dict | None):
            return arguments
    raise OptionError(f"--template-args takes a JSON object, not {text!r:.200}.")
