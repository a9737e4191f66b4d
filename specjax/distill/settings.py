"""What decides a run's weights. A folder belongs to one set of these."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from specjax.distill.losses import BY_NAME
from specjax.errors import OptionError
from specjax.machine import default_device

SOURCES = "target", "draft", "mix", "text"
NEW_HEAD = {"loss": "kl", "learning_rate": 1e-3}
"""The defaults for a head that starts from noise."""

_MOST_SLOTS = 15


def _by_device(cpu: Any, accelerator: Any) -> Any:
    return field(default_factory=lambda: cpu if default_device().platform == "cpu" else accelerator)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword options of `train`. docs/distill.md describes each."""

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

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Settings":
        """From keywords, where None stands for the default."""
        known = [f.name for f in fields(cls)]
        if unknown := sorted(given.keys() - set(known)):
            raise OptionError(f"There is no setting {unknown[0]}. They are: {', '.join(known)}.")
        return cls(**{**defaults, **{name: x for name, x in given.items() if x is not None}})

    def __post_init__(self) -> None:
        choices = {"loss": [*BY_NAME], "data": SOURCES, "compute_dtype": ["float32", "bfloat16"]}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise OptionError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
        check_number("temperature", self.temperature, zero=True)
        for name in "learning_rate", "epochs":
            check_number(name, getattr(self, name))
        least = {"seed": 0, "layers": 1, "vocab": 2, "sequence_length": 16}
        counts = "batch_size accumulate max_new_tokens held_out shard_size top_logprobs unroll"
        for name in *least, *counts.split():
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least.get(name, 1))
        if self.unroll > _MOST_SLOTS:
            raise OptionError(f"unroll must be at most {_MOST_SLOTS}, not {self.unroll}.")
        if not isinstance(self.remat, bool):
            raise OptionError(f"remat must be True or False, not {self.remat!r}.")

    @property
    def rows(self) -> int:
        """Packed rows in one update."""
        return self.batch_size * self.accumulate

    @property
    def slots(self) -> int:
        """Responses written at once."""
        return math.ceil(self.shard_size / 2)

    @property
    def top(self) -> int:
        """Tokens kept of each distribution. A greedy target's has only one."""
        return self.top_logprobs if self.temperature else 1


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise OptionError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_number(name: str, value: Any, zero: bool = False) -> None:
    real = isinstance(value, int | float) and not isinstance(value, bool)
    if not real or not 0 <= value < math.inf or not (value or zero):
        wanted = "0 or more" if zero else "above 0"
        raise OptionError(f"{name} must be a finite number, {wanted}, not {value!r}.")
