"""A weight matrix in the layout of the CPU kernels, and the calls that use it."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from specjax.errors import ModelError
from specjax.ops import native
from specjax.ops.leaves import array_type, scales_fault
from specjax.ops.pointwise import GATED, Fused, Norm
from specjax.pytrees import pytree

PROLOGUES = (None, "rms", "layer", "swiglu", "gelu", "geglu", "clamped")  # as in kernels.h
_GROUP = 64  # kGroup in kernels.h, which rows of integers are padded to
_ALIGNMENT = 64  # What XLA needs to adopt a buffer without copying it.
_BLOCK_BYTES = 2**28  # Far above NumPy's threshold for huge pages, and it wastes little.
_PLAIN = "float32", "float16"  # Formats whose panels have one order. See `at` in formats.h.


class Arena:
    """Hands out memory in pieces of large arrays.

    NumPy asks the system for huge pages only for large arrays, and small pages slow every pass over
    the weights. A block is no larger than what is `expected`, since a `ulimit` counts all of it.
    """

    def __init__(self, expected: int = _BLOCK_BYTES) -> None:
        self._block_bytes, self._rest = min(expected, _BLOCK_BYTES), np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size + _ALIGNMENT > len(self._rest):
            self._rest = np.empty(max(size + _ALIGNMENT, self._block_bytes), np.uint8)
        start = -self._rest.ctypes.data % _ALIGNMENT
        piece, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return piece.view(dtype).reshape(shape)


@pytree
class Packed:
    """A matrix in the panels of one instruction set's kernels. Only integer panels have scales."""

    panels: Array
    scales: Array | None
    shape: tuple[int, int] = field(metadata={"static": True})
    isa: str = field(metadata={"static": True})
    layout: tuple[tuple[int, ...], str] = field(metadata={"static": True})
    """The shape and the dtype that the panels were packed in."""
    code: str | None = field(default=None, metadata={"static": True})
    """That of a matrix that was published quantised, whose scales lie within its panels."""

    @property
    def format(self) -> np.int32:
        return native.format_code(self.panels.dtype, self.code)

    @classmethod
    def pack(
        cls, blocks: Sequence[np.ndarray], isa: str, arena: Arena, dtype: DTypeLike, bits: float = 0
    ) -> "Packed":
        """Copies blocks of rows into panels of `dtype`. An integer format has so many `bits`."""
        blocks = [np.require(block, requirements=["C", "A"]) for block in blocks]
        rows = np.concatenate([b.ctypes.data + b.strides[0] * np.arange(len(b)) for b in blocks])
        outputs, inputs, width = len(rows), blocks[0].shape[1], native.panel_width(isa)
        depth = int((inputs + -inputs % _GROUP) * bits / 8) if bits else inputs
        panels = arena.empty((math.ceil(outputs / width), depth, width), dtype)
        scales = np.empty(outputs, np.float32) if bits else None
        native.library().specjax_pack(
            isa.encode(),
            ctypes.c_void_p(rows.ctypes.data),
            int(native.format_code(blocks[0].dtype)),
            int(native.format_code(dtype)),
            ctypes.c_void_p(panels.ctypes.data),
            ctypes.c_void_p(None if scales is None else scales.ctypes.data),
            ctypes.c_int64(outputs),
            ctypes.c_int64(inputs),
        )
        on_device, its_scales = jax.device_put((panels, scales), may_alias=True)
        return cls(on_device, its_scales, (outputs, inputs), isa, (panels.shape, panels.dtype.name))

    def fault(self) -> str | None:
        """Why the arrays are not those of this matrix, as can follow `jax.tree.unflatten`."""
        (shape, dtype), found = self.layout, array_type(self.panels)
        if found not in [f"{d}{list(shape)}" for d in (_PLAIN if dtype in _PLAIN else [dtype])]:
            return f"the CPU kernels packed it as {dtype}{list(shape)}, but it is now {found}"
        return scales_fault(self.scales, self.shape[0]) if "int8" in dtype else None

    def checked_panels(self) -> Array:
        """The kernels trust their operands, and would read past the end of other panels."""
        if fault := self.fault():
            raise ModelError(f"A weight does not fit its model: {fault}.")
        return self.panels

    def linear(self, x: Array, live: Array, fused: Fused) -> Array:
        """`ops.linear`, as one call of the kernels."""
        (outputs, inputs), before = self.shape, fused.before
        norm, prologue = (before, before.kind) if isinstance(before, Norm) else (None, before)
        after_scale, after_epsilon = native.rms_operands(fused.after)
        result = jax.ShapeDtypeStruct((*live.shape, outputs), jnp.float32)
        return jax.ffi.ffi_call("specjax_linear", result, vmap_method="sequential")(
            native.operand(x, *live.shape, 2 * inputs if prologue in GATED else inputs),
            live,
            self.checked_panels(),
            native.operand(self.scales, outputs),
            native.operand(norm.scale if norm else None, inputs),
            native.operand(norm.bias if norm else None, inputs),
            native.operand(fused.bias, outputs),
            native.operand(after_scale, outputs),
            native.operand(fused.residual, *result.shape),
            isa=self.isa,
            format=self.format,
            inputs=np.int64(inputs),
            prologue=np.int32(PROLOGUES.index(prologue)),
            epsilon=np.float32(norm.epsilon if norm else 0),
            after_epsilon=after_epsilon,
            gain=np.float32(fused.gain or 1),
        )

    def normalize(self, norm: Norm, x: Array) -> Array:
        """An RMSNorm by this matrix's kernels."""
        scale, epsilon = native.rms_operands(norm)
        call = jax.ffi.ffi_call("specjax_rms_norm", x, vmap_method="sequential")
        operands = native.operand(x, *x.shape), native.operand(scale, x.shape[-1])
        return call(*operands, isa=self.isa, epsilon=epsilon)

    def take_rows(self, ids: Array) -> Array:
        outputs, inputs = self.shape
        result = jax.ShapeDtypeStruct((*ids.shape, inputs), jnp.float32)
        return jax.ffi.ffi_call("specjax_take_rows", result, vmap_method="sequential")(
            ids.astype(jnp.int32),
            self.checked_panels(),
            native.operand(self.scales, outputs),
            isa=self.isa,
            format=self.format,
            outputs=np.int64(outputs),
        )
