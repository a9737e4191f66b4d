"""Holds specjax's compiled programs, and lets go of those that were used least recently.

`jax.jit` keeps a program for each shape for as long as the function lives, and has no public way to
drop one. But it refers to the function only weakly. So each shape gets a jitted copy of the
function to itself, and dropping that copy frees its trace, its lowering and its machine code. No
other cache of JAX's is touched.
"""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from specjax.machine import mappings_are_scarce, return_freed_memory, whole_setting

R = TypeVar("R")
Key = tuple[object, ...]
CompilerOptions = dict[str, Any]

MOST_PROGRAMS = 64
"""A shape of call takes at most seven programs, so this is room for nine or more shapes in turn, in
about a gigabyte. SPECJAX_PROGRAMS overrides it."""
_FEWEST_PROGRAMS = 8
"""A shape of call is kept, however scarce mappings are."""
_LARGEST_SETTING = 2**16


class Executable(NamedTuple):
    """A program that was compiled ahead of its first call."""

    run: jax.stages.Compiled
    temporary_bytes: int
    """What a call needs beside its arguments, such as attention's scores."""


@dataclass
class _Held:
    jitted: jax.stages.Wrapped
    executable: Executable | None = None
    compiled_for: object = None
    """The options and the `_circumstances` of the executable."""
    results: tuple[object, PyTree] = (None, None)
    """The `_circumstances` of the last `eval_shape`, and what it found."""


_held: OrderedDict[Key, _Held] = OrderedDict()
"""From the least to the most recently used."""
_lock = threading.Lock()
_probe = jax.jit(lambda: 0)
"""Its jaxpr is a new object whenever JAX would trace again, as after `jax.clear_caches`."""


class Program(Generic[R]):
    """A function under `jax.jit`, whose compiled forms count towards the bound.

    Its arguments are given by position. `static` and `donate` name some of them. It has no
    `keep_unused`, since JAX 0.12 never frees a program that was compiled with that.
    """

    def __init__(
        self, function: Callable[..., R], static: Sequence[str] = (), donate: Sequence[str] = ()
    ) -> None:
        names = list(inspect.signature(function).parameters)
        self._function, self._static = function, [names.index(name) for name in static]
        self._options: dict[str, Any] = {"static_argnames": static, "donate_argnames": donate}

    def __call__(self, *arguments: PyTree) -> R:
        return self.jitted(*arguments)(*arguments)

    def lower(self, *arguments: PyTree) -> jax.stages.Lowered:
        return self.jitted(*arguments).lower(*arguments)

    def eval_shape(self, *arguments: PyTree) -> R:
        held, now = self._hold(arguments), _circumstances(arguments)
        if (results := held.results)[0] != now:
            results = held.results = now, held.jitted.trace(*arguments).out_info
        return results[1]

    def is_held(self, *arguments: PyTree) -> bool:
        """Whether it has been used for arguments of these shapes, and not dropped since."""
        return self._key(arguments) in _held

    def jitted(self, *arguments: PyTree) -> jax.stages.Wrapped:
        """The copy for arguments of these shapes. A loop keeps it, and so looks it up only once."""
        return self._hold(arguments).jitted

    def compile_aside(
        self, arguments: Sequence[PyTree], options: CompilerOptions
    ) -> Future[Executable]:
        """Traces now, and compiles on another thread, since XLA does much of that on one core."""
        held, now = self._hold(arguments), (options, _circumstances(arguments))
        with _lock:
            if held.executable and held.compiled_for == now:
                (known := Future[Executable]()).set_result(held.executable)
                return known
        lowered, aside = held.jitted.lower(*arguments), ThreadPoolExecutor(1)
        compiling = aside.submit(lambda: _executable(held, lowered.compile(options), now))
        aside.shutdown(wait=False)
        return compiling

    def _hold(self, arguments: Sequence[PyTree]) -> _Held:
        key = self._key(arguments)
        with _lock:
            if (found := _held.get(key)) is not None:
                _held.move_to_end(key)
                return found
        return _add(key, _Held(jax.jit(own_copy(self._function), **self._options)))

    def _key(self, arguments: Sequence[PyTree]) -> Key:
        """Classes with like fields have equal structures. Their hashes keep them apart here."""
        static = tuple(arguments[index] for index in self._static)
        traced = [x for index, x in enumerate(arguments) if index not in self._static]
        leaves, structure = jax.tree.flatten(traced)
        shapes = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)
        return self, static, hash(structure), structure, shapes


def program(
    static: Sequence[str] = (), donate: Sequence[str] = ()
) -> Callable[[Callable[..., R]], Program[R]]:
    """`Program` as a decorator."""
    return lambda function: Program(function, static, donate)


def own_copy(function: Callable[..., R]) -> Callable[..., R]:
    """The same function as a new object. What JAX compiles of it is freed along with it."""
    return functools.wraps(function)(lambda *arguments, **named: function(*arguments, **named))


def _circumstances(arguments: Sequence[PyTree]) -> object:
    """What a program depends on beside its key.

    JAX would find an unchanged program too, but takes as long as a small model's pass to do so.
    """
    places = [
        (x.sharding, x.committed, x.aval) if _is_on_a_device(x) else object()
        for x in jax.tree.leaves(arguments)
        if not isinstance(x, np.ndarray | np.generic | int | float)
    ]
    return places, jax.config.values, _probe.trace().jaxpr


def _executable(held: _Held, compiled: jax.stages.Compiled, circumstances: object) -> Executable:
    """JAX keeps the machine code, but wraps it anew each time, and a new wrapper starts slowly."""
    known = held.executable
    if known is None or known.run.runtime_executable() is not compiled.runtime_executable():
        memory = compiled.memory_analysis()
        known = Executable(compiled, memory.temp_size_in_bytes if memory else 0)
    with _lock:
        held.executable, held.compiled_for = known, circumstances
    return known


def _is_on_a_device(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _add(key: Key, new: _Held) -> _Held:
    """Holds a program, unless another thread was first, and drops the oldest to make room."""
    most = _room()
    with _lock:
        held = _held.setdefault(key, new)
        dropped = [_held.popitem(last=False) for _ in range(len(_held) - most)]
    if dropped:
        dropped.clear()  # outside the lock, since freeing a program can run any finalizer
        return_freed_memory()
    return held


def _room() -> int:
    """How many programs may be held. It is half as many as now if mappings are scarce.

    On a CPU each kernel of a program takes memory mappings, and XLA aborts when Linux has no more.
    A large model's programs can use them up before the holder is full.
    """
    most = whole_setting("SPECJAX_PROGRAMS", _FEWEST_PROGRAMS, _LARGEST_SETTING) or MOST_PROGRAMS
    return min(most, max(_FEWEST_PROGRAMS, len(_held) // 2)) if mappings_are_scarce() else most
