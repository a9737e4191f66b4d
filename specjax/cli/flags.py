"""The flags that the commands share."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

_MODELS, _DECODING = "Models", "Decoding"


def _flag(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel)


Target = Annotated[str, _flag(_MODELS, "The model whose output you want: a hub id or a folder.")]
Draft = Annotated[str | None, _flag(_MODELS, "A smaller model with the same tokenizer.")]
Revision = Annotated[str | None, _flag(_MODELS, "The target's branch, tag or commit on the hub.")]
Dtype = Annotated[
    str | None, _flag(_MODELS, "float32, bfloat16 or float16. By default each checkpoint's own.")
]
Quantize = Annotated[str, _flag(_MODELS, "int8 or none, for the target. int8 changes its output.")]
DraftQuantize = Annotated[
    str, _flag(_MODELS, "int8, none, or auto: int8 with the CPU kernels. Decoding stays exact.")
]
Backend = Annotated[str | None, _flag(_MODELS, "auto, jax, native, or an instruction set.")]

NumDraft = Annotated[int, _flag(_DECODING, "Tokens drafted in each round.")]
Verifier = Annotated[str, _flag(_DECODING, "block or rejection. Both are exact.")]
MaxNewTokens = Annotated[int, _flag(_DECODING, "The most tokens to generate.")]
Temperature = Annotated[float, _flag(_DECODING, "0 is greedy.")]
TopK = Annotated[int | None, _flag(_DECODING, "Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, _flag(_DECODING, "Sample from tokens that hold this probability.")]
StopTokens = Annotated[
    list[int] | None,
    _flag(_DECODING, "An id that ends the text, in place of the model's. Repeatable."),
]
Seed = Annotated[int | None, _flag(_DECODING, "Makes sampling repeatable.")]

Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def models(given: Mapping[str, Any]) -> Any:
    """Those of a command's values that say which models to load, and how."""
    names = "target", "draft", "revision", "dtype", "quantize", "draft_quantize", "backend"
    return {name: given[name] for name in names}


def decoding(given: Mapping[str, Any]) -> Any:
    """Those that are options of `generate`."""
    names = "num_draft", "verifier", "max_new_tokens", "temperature", "top_k", "top_p", "seed"
    return {name: given[name] for name in names} | {"stop_tokens": given["stop_tokens"] or None}
