"""What an adapter provides, and a checked view of config.json to provide it from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from specjax.errors import ModelError
from specjax.models.config import Config


class Source(NamedTuple):
    """The tensors that are stacked to make one of the decoder's, by name, with their shapes."""

    parts: dict[str, tuple[int, ...]]
    transposed: bool = False
    """Whether the checkpoint stores a matrix as [inputs, outputs]."""


@dataclass(frozen=True)
class Fields:
    """The values of a config. A value that is null counts as absent."""

    values: dict[str, Any]
    origin: str

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < 1:
            self.refuse(name, "it must be a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(name, "it must be a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        return self.choice(name, default, not default)

    def choice(self, name: str, *supported: Any) -> Any:
        """One of the supported values, the first being the default."""
        value = self.get(name, supported[0])
        if value not in supported:
            self.refuse(name, f"specjax supports only {' or '.join(map(repr, supported))}")
        return value

    def section(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.get(name, {}), dict):
            self.refuse(name, "it must be an object")
        return value

    def refuse(self, name: str, reason: str) -> NoReturn:
        found = f"{name} = {self.values[name]!r:.100}" if name in self.values else f"no {name}"
        raise ModelError(f"The config of {self.origin} has {found}, but {reason}.")


class Family(NamedTuple):
    """An adapter from one `model_type` to the decoder."""

    config: Callable[[Fields], Config]
    sources: Callable[[Config], dict[str, Source]]
    """The source of each of the decoder's tensors."""
    prefix: str
    """What some checkpoints put before the names of the tensors in the body, and some do not."""
    buffers: tuple[str, ...]
    """Endings of names of stored tensors that are not weights."""
    depth_field: str
    """The config's name for the number of layers."""
