"""The settings that decide a run's weights."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from specjax.distill.losses import BY_NAME
from specjax.distill.optimizers import OPTIMIZERS
from specjax.distill.parts import PARTS
from specjax.errors import OptionError
from specjax.machine import default_device
from specjax.ops.formats import FORMATS
from specjax.text.chat import ChatOptions

SOURCES = "target", "draft", "mix", "text"
HEAD_TYPES = "eagle3", "dflash", "dspark"
"""The first is what `head=True` alone makes."""

T = TypeVar("T")

MOST_SLOTS = 15
"""Each slot of a head adds a pass to the compiled step, so a slip of the finger is refused."""
_MOST_HEAD_LAYERS = 32
"""Published block drafters have 3 to 8."""


def _by_device(cpu: T, accelerator: T) -> T:
    """A field whose default depends on the platform of JAX's default device."""
    return field(default_factory=lambda: cpu if default_device().platform == "cpu" else accelerator)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword options of `train`. A run can be resumed only with the same ones.

    Where two defaults are given, the first is for a CPU and the second for an accelerator. Of those
    that it is not given, `train` chooses some by its budget, as docs/distill.md lists.

    Attributes:
        temperature: The temperature that you will decode at. At 0, the draft learns the target's
            most likely token.
        loss: "kl", "reverse-kl", "js", "tv", "log-alpha", "hybrid" or "dspark", as in `losses`. A
            new head has "kl" by default, and a given block drafter has its paper's.
        data: Who writes the responses: "target", "draft", "mix" for each in turn, or "text" for
            those that came with the prompts.
        learning_rate: The optimiser's peak rate. A new head has about 0.001 by default.
        seed: Orders the data, samples the draft's responses and draws a new head's weights.
        layers: Cut the draft to this many layers before training.
        vocab: Let the draft propose only this many tokens, those that the target uses most.
        unroll: The number of consecutive drafts that a head is trained for, at most 15. A new
            block drafter makes so many, by default 5 or 7. A given one trains all that it makes.
        batch_size: The packed rows in one pass: 1 or 16.
        accumulate: The passes in one update.
        sequence_length: The tokens in a packed row.
        max_new_tokens: The longest response that a model writes.
        epochs: With a budget of steps, how often each response is to be used.
        held_out: The prompts that are kept for measuring, up to a fifth of those given.
        shard_size: The responses in one file of the cache: 32 or 512.
        top_logprobs: The tokens that are kept of each of the target's distributions.
        compute_dtype: For the matrix products: "float32" or "bfloat16". Weights stay float32.
        remat: Compute each layer again in the backward pass, to save memory: False or True.
        template_args: Variables of the chat template. Give those that you will decode with.
        allow_special: Let any message spell control tokens.
        part: What is trained of a model: "all", "adapters", "last-layers" or "norms".
        optimizer: "adam" or "muon".
        quantize: Load the target as "int8" or "int4", which writes data sooner on a CPU.
        speculate: Let the given draft model speed up the target's writing.
        head_type: With no draft, train a new head: "eagle3", "dflash" or "dspark".
        head_layers: The layers of a new block drafter: 1 or 5.
        anchors: The blocks that a block drafter trains on in each packed row: 112 or 256.

    Raises:
        OptionError: A value has the wrong type, or is out of its range.

    Examples:
        >>> import specjax
        >>> specjax.distill.Settings(batch_size=4, accumulate=2).rows
        8
    """

    temperature: float = 1.0
    loss: str = "js"
    data: str = "target"
    learning_rate: float = 1e-4
    seed: int = 0
    layers: int | None = None
    vocab: int | None = None
    unroll: int = 3
    batch_size: int = _by_device(1, 16)
    accumulate: int = 1
    sequence_length: int = 512
    max_new_tokens: int = 128
    epochs: float = 2.0
    held_out: int = 24
    shard_size: int = _by_device(32, 512)
    top_logprobs: int = 128
    compute_dtype: str = _by_device("float32", "bfloat16")
    remat: bool = _by_device(False, True)
    template_args: Mapping[str, Any] | None = field(default=None, hash=False)
    allow_special: bool = False
    part: str = "all"
    optimizer: str = "adam"
    quantize: str | None = None
    speculate: bool = False
    head_type: str | None = None
    head_layers: int | None = None
    anchors: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Settings":
        """Makes settings from `train`'s keywords, where None stands for the default."""
        known = [f.name for f in fields(cls)]
        if unknown := sorted(given.keys() - set(known)):
            raise OptionError(f"There is no setting {unknown[0]}. They are: {', '.join(known)}.")
        return cls(**{**defaults, **{name: x for name, x in given.items() if x is not None}})

    def __post_init__(self) -> None:
        choices = {"loss": [*BY_NAME], "data": SOURCES, "compute_dtype": ["float32", "bfloat16"]}
        choices |= {"part": [*PARTS], "optimizer": [*OPTIMIZERS]}
        choices |= {} if self.quantize is None else {"quantize": [*FORMATS]}
        choices |= {} if self.head_type is None else {"head_type": HEAD_TYPES}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise OptionError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
        check_number("temperature", self.temperature, zero=True)
        for name in "learning_rate", "epochs":
            check_number(name, getattr(self, name))
        least = {
            "seed": 0,
            "layers": 1,
            "vocab": 2,
            "sequence_length": 16,
            "head_layers": 1,
            "anchors": 1,
        }
        counts = "batch_size accumulate max_new_tokens held_out shard_size top_logprobs unroll"
        for name in *least, *counts.split():
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least.get(name, 1))
        for name, most in ("unroll", MOST_SLOTS), ("head_layers", _MOST_HEAD_LAYERS):
            if (value := getattr(self, name) or 0) > most:
                raise OptionError(f"{name} must be at most {most}, not {value}.")
        for name in "remat", "speculate":
            if not isinstance(value := getattr(self, name), bool):
                raise OptionError(f"{name} must be True or False, not {value!r}.")
        ChatOptions.of(vars(self)).check()
        try:  # as the run's record will hold them, so that the two compare equal
            arguments = json.loads(json.dumps(dict(self.template_args or {})))
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"template_args must be plain JSON to be recorded: {error}."
            ) from None
        object.__setattr__(self, "template_args", arguments or None)

    @property
    def rows(self) -> int:
        """The number of packed rows in one update."""
        return self.batch_size * self.accumulate

    @property
    def writing_batch_size(self) -> int:
        """The number of responses that are written at once: the batch size of decoding."""
        return math.ceil(self.shard_size / 2)

    slots = writing_batch_size  # its released name

    @property
    def top(self) -> int:
        """The number of tokens kept of each of the target's distributions. It is 1 if greedy."""
        return self.top_logprobs if self.temperature else 1


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_number(name: str, value: object, zero: bool = False) -> None:
    real = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
    if not real or not (value or zero):
        wanted = "0 or more" if zero else "above 0"
        raise OptionError(f"{name} must be a finite number, {wanted}, not {value!r}.")
