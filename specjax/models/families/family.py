"""What describes a family of checkpoints, and a checked view of config.json to read it from."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from jaxtyping import PyTree

from specjax.errors import ModelError
from specjax.models.config import Config, HeadConfig
from specjax.models.naming import HEAD

T = TypeVar("T")

MOST_LAYERS = MOST_HEADS = 4096
"""Some thirty times what the largest published models have."""
LARGEST_SIZE = 2**24
"""The limit on any other size. The largest vocabularies have about 2**18 tokens."""
MOST_POSITIONS = 2**31 - 1
"""Positions are int32."""
_LARGEST_FLOAT32 = 3.4e38

TANH_GELUS = "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate"
"""The names that transformers has for one function, the approximation of GELU by tanh."""


def whole(value: object) -> int | None:
    """A whole number, however JSON spells it, or None for anything else."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None


class Source(NamedTuple):
    """The tensors that are stacked to make one of the decoder's, by name, with their shapes."""

    parts: dict[str, tuple[int, ...]]
    transposed: bool = False
    """Whether the checkpoint stores a matrix as [inputs, outputs]."""
    offset: float = 0.0
    """What to add to the stored values."""
    flat: bool = False
    """Whether the decoder holds it as a vector."""
    ids: bool = False
    """Whether it is stored as integers. They are held as float32, which is exact for any id."""

    def as_rows(self, stored: PyTree) -> PyTree:
        """A part as a block of the decoder's rows. A stack of matrices becomes one."""
        if self.flat or stored.ndim == 1:
            return stored.reshape(-1)
        matrices = stored.swapaxes(-1, -2) if self.transposed else stored
        return matrices.reshape(-1, matrices.shape[-1])

    def as_stored(self, part: str, rows: PyTree) -> PyTree:
        """The inverse of `as_rows`."""
        shape = self.parts[part]
        if self.transposed and len(shape) > 1:
            return rows.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        return rows.reshape(shape)

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        """Each part's block of rows."""
        sizes = [len(self.as_rows(np.broadcast_to(0, shape))) for shape in self.parts.values()]
        return dict(zip(self.parts, np.split(whole, np.cumsum(sizes)[:-1]), strict=True))


@dataclass(frozen=True)
class Fields:
    """The values of a config. A value that is null counts as absent."""

    values: dict[str, Any]
    origin: str

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        """These fields, with defaults for the names that are missing. A null stays null."""
        return Fields({**defaults, **self.values}, self.origin)

    def updated(self, values: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **values}, self.origin)

    def optional(self, read: Callable[[str], T], name: str) -> T | None:
        return None if self.get(name) is None else read(name)

    def count(
        self, name: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE
    ) -> int:
        value = whole(self.get(name, default))
        if value is None or value < least:
            self.refuse(name, "it must be a positive integer")
        if value > most:
            self.refuse(name, f"specjax supports at most {most:,}")
        return value

    def positions(self, name: str, default: int | None = None) -> int:
        """A number of positions, which costs nothing until they are used."""
        return self.count(name, default, most=MOST_POSITIONS)

    def window(self, name: str) -> int | None:
        """A sliding window, or None if it is switched off by null, false or 0."""
        if self.get(name, 0) == 0:
            return None
        value = whole(self.get(name))
        return MOST_POSITIONS if value and value > MOST_POSITIONS else self.positions(name)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value <= _LARGEST_FLOAT32:
            self.refuse(name, "it must be a positive number that float32 can hold")
        return float(value)

    def layers(self, name: str) -> tuple[int, ...]:
        """A list of layers by their numbers, which may be absent."""
        listed = self.get(name, [])
        if not isinstance(listed, list) or any(whole(x) is None for x in listed):
            self.refuse(name, "it must list layers by their numbers")
        return tuple(map(int, listed))

    def text(self, name: str) -> str:
        if not isinstance(value := self.get(name), str):
            self.refuse(name, "it must be a string")
        return value

    def flag(self, name: str, default: bool) -> bool:
        return self.choice(name, default, not default)

    def choice(self, name: str, *supported: Any) -> Any:
        """One of the supported values, the first being the default."""
        value = self.get(name, supported[0])
        if value not in supported:
            self.refuse(name, f"specjax supports only {' or '.join(map(repr, supported))}")
        return value

    def section(self, name: str) -> dict[str, Any]:
        """An object, which is empty if it is switched off by null, false or an empty list."""
        if not isinstance(value := self.get(name) or {}, dict):
            self.refuse(name, "it must be an object")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.section(name), self.origin)

    def refuse(self, name: str, reason: str) -> NoReturn:
        found = f"{name} = {self.values[name]!r:.100}" if name in self.values else f"no {name}"
        raise ModelError(f"The config of {self.origin} has {found}, but {reason}.")


class Family(NamedTuple):
    """How the checkpoints of one `model_type` map to the decoder."""

    config: Callable[[Fields], Config]
    sources: Callable[[Config], dict[str, Source]]
    """The source of each of the decoder's tensors."""
    prefix: str
    """A pattern for what some checkpoints put before the names of tensors, and some do not."""
    body: str
    """What transformers puts before the names of all tensors but the head."""
    unused: str
    """A pattern for the names of stored tensors that the decoder does not need."""
    layer_fields: Callable[[Config], dict[str, Any]]
    """The fields of config.json that describe the layers, to save a model that has lost some."""
    from_tensors: Callable[[Config, Collection[str]], Config] = lambda config, stored: config
    """The config, once the names of the stored tensors are known."""
    surplus: Callable[[Config], Collection[str]] = lambda config: ()
    """Tensors that a checkpoint with this config may have, and that are not needed."""

    def all_sources(self, config: Config) -> dict[str, Source]:
        """`sources`, with the output head if that is a tensor of its own."""
        head = {"head.weight": Source({HEAD: (config.vocab_size, config.width)})}
        table = self.sources(config)
        is_whole = config.head_name in table or isinstance(config, HeadConfig)
        return table if is_whole else table | head

    def short_name(self, name: str) -> str:
        """A stored tensor's name without its prefix, as `sources` has it."""
        return re.sub(f"^{self.prefix}", "", name)
