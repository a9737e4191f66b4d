"""Several processes on one mesh.

They must run the same programs in the same order, or they hang. So whatever one of them could see
differently, such as a file, the clock or an error, is shared before it is used.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather
from jax.sharding import Mesh

from specjax.errors import OptionError, SpecjaxError

T = TypeVar("T")

_LEAST_BYTES = 1024
"""Messages are padded to at least this size, so that most of them share one compiled program."""


@dataclass(frozen=True)
class Hosts:
    """The processes that share a mesh. With only one, each method just does the work."""

    several: bool = False

    @classmethod
    def of(cls, mesh: Mesh | None) -> "Hosts":
        count = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
        if count not in (1, jax.process_count()):
            raise OptionError(f"A mesh must be on one host or on all, not on {count} of them.")
        return cls(count > 1)

    @property
    def index(self) -> int:
        return jax.process_index() if self.several else 0

    def each(self, work: Callable[..., T], *arguments: object) -> list[T]:
        """Every host does the work and gets all the results. A SpecjaxError is raised on all."""
        if not self.several:
            return [work(*arguments)]
        try:
            outcome: T | SpecjaxError = work(*arguments)
        except SpecjaxError as error:
            outcome = type(error)(f"{error} (On host {self.index}.)")
        outcomes = _gather(outcome)
        for failure in outcomes:
            if isinstance(failure, SpecjaxError):
                raise failure
        return cast(list[T], outcomes)

    def first(self, work: Callable[..., T], *arguments: object) -> T:
        """Only the first host does the work. The others wait, and get its result."""
        return cast(T, self.each(lambda: None if self.index else work(*arguments))[0])

    def broadcast(self, arrays: T) -> T:
        """The first host's values of arrays that all have. They travel one at a time."""
        return jax.tree.map(broadcast_one_to_all, arrays) if self.several else arrays

    def own(self, work: Callable[..., T], *arguments: object) -> T:
        """Every host does the work and keeps its result to itself. Errors are still shared."""
        results: list[T] = []
        self.each(lambda: results.append(work(*arguments)))
        return results[0]

    def require_alike(self, what: str, work: Callable[[], object]) -> None:
        """Raises on every host unless the work gives the same value on all of them."""
        values = self.each(work) if self.several else []
        if any(value != values[0] for value in values):
            raise OptionError(f"The hosts have different {what}. Give all of them the same.")

    @contextlib.contextmanager
    def entering(self, manager: contextlib.AbstractContextManager[T]) -> Iterator[T | None]:
        """Only the first host enters the context manager, and the others get None."""
        entered: list[T] = []
        with contextlib.ExitStack() as stack:
            self.first(lambda: entered.append(stack.enter_context(manager)))
            yield entered[0] if entered else None


def _gather(value: T) -> list[T]:
    """Every host's value. Their sizes are rounded up, so that few shapes are compiled."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = process_allgather(np.int32(len(data))).tolist()
    width = max(_LEAST_BYTES, 1 << (max(sizes) - 1).bit_length())
    rows = process_allgather(np.pad(data, (0, width - len(data))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]
