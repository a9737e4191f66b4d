"""Attention through the CPU kernels."""

import math
from dataclasses import field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.errors import ModelError
from specjax.ops import native
from specjax.ops.block import PADDING, Block, Positions
from specjax.ops.caches import CacheShape, LayerCache, OneRow
from specjax.ops.definition import Attended, Attention
from specjax.ops.leaves import array_type, holds_floats
from specjax.pytrees import pytree

MAX_HEAD_SIZE = 512  # kWidestHead in attention.h


@pytree
class Panels(LayerCache):
    """One layer's cache, in the panels of an instruction set's kernels."""

    keys: Array
    values: Array
    isa: str = field(metadata={"static": True})

    reads_only_live = True

    @classmethod
    def empty(cls, shape: CacheShape, isa: str) -> Self:
        width, capacity, size = native.panel_width(isa), shape.capacity, shape.head_size
        keys = shape.batch, shape.heads, math.ceil(capacity / width), size, width
        values = shape.batch, shape.heads, math.ceil(size / width), capacity, width
        return cls(jnp.zeros(keys, shape.dtype), jnp.zeros(values, shape.dtype), isa)

    def row_view(self, row: Array) -> LayerCache:
        return self if len(self.keys) == 1 else OneRow(self, row)

    def copy_row(self, source: Array, row: Array, length: Array) -> Self:
        """Touches only the positions asked for, since a page takes memory once it is written."""
        self._check()
        (_, heads, _, size, width), parts = self.keys.shape, self.values.shape[2]

        def copy(array: Array, runs: int, elements: Array) -> Array:
            call = jax.ffi.ffi_call("specjax_copy_row", array, input_output_aliases={0: 0})
            return call(array, jnp.array([source, row, elements], jnp.int32), runs=np.int64(runs))

        keys = copy(self.keys, heads, (length + -length % width) * size)
        return replace(self, keys=keys, values=copy(self.values, heads * parts, length * width))

    def attend(
        self, qkv: Array, block: Block, how: Attention, row: Array | None = None
    ) -> tuple[Attended, Self]:
        """Given a `row`, the inputs are a batch of one, and are that row's."""
        positions, indices = block.positions, block.cache_indices
        mask = jnp.zeros(0, bool) if block.is_chain else block.among_itself(how.window)
        self._check()
        (batch, kv_heads, _, size, _), tokens = self.keys.shape, positions.shape[1]
        batch = batch if row is None else 1
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"The kernels take heads up to {MAX_HEAD_SIZE} wide, not {size}.")
        if positions.shape != (batch, tokens):
            raise ValueError(f"A cache of {batch} rows got positions of shape {positions.shape}.")
        if indices.shape != (batch, tokens) or mask.shape not in [(0,), (batch, tokens, tokens)]:
            raise ValueError(
                f"A block of {batch} x {tokens} has indices or a mask of another size."
            )
        width = kv_heads * size
        group = qkv.shape[-1] // width - 2
        rotary = None if how.frequencies is None else jnp.asarray(how.frequencies)
        (q_scale, _), (k_scale, epsilon) = map(native.rms_operands, (how.q_norm, how.k_norm))
        is_joint = q_scale is not None and len(q_scale) > size
        result = jax.ShapeDtypeStruct((batch, tokens, group * width), jnp.float32)
        attended, keys, values = jax.ffi.ffi_call(
            "specjax_attention",
            (result, self.keys, self.values),
            input_output_aliases={5: 1, 6: 2},
            vmap_method="sequential",
        )(
            native.operand(qkv, batch, tokens, (group + 2) * width),
            positions.astype(jnp.int32),
            native.operand(rotary, min(0 if rotary is None else len(rotary), size // 2)),
            native.operand(q_scale, group * width if is_joint else size),
            native.operand(k_scale, width if is_joint else size),
            self.keys,
            self.values,
            jnp.int32(0 if row is None else row),
            native.operand(how.sinks, group * kv_heads),
            indices.astype(jnp.int32),
            mask,
            isa=self.isa,
            format=native.format_code(self.keys.dtype),
            scale=np.float32(how.scale),
            magnitude=np.float32(how.magnitude),
            cap=np.float32(how.cap or 0),
            epsilon=epsilon,
            window=np.int64(how.window or PADDING),
            value_norm=how.value_norm,
            limit=np.int64(PADDING if how.ring else self.values.shape[3]),
        )
        return attended, replace(self, keys=keys, values=values)

    def store(self, kv: Array, block: Block, how: Attention, *row: Array) -> Self:
        return self.attend(kv, block, how, *row)[1]

    def move(self, sources: Positions, targets: Positions) -> Self:
        self._check()
        if sources.shape != targets.shape or sources.shape[:-1] != self.keys.shape[:1]:
            raise ValueError(f"A cache of {len(self.keys)} rows got indices of {sources.shape}.")
        arrays, code = (self.keys, self.values), native.format_code(self.keys.dtype)
        call = jax.ffi.ffi_call(
            "specjax_move", arrays, input_output_aliases={0: 0, 1: 1}, vmap_method="sequential"
        )
        indices = (at.astype(jnp.int32) for at in (sources, targets))
        keys, values = call(*arrays, *indices, isa=self.isa, format=code)
        return replace(self, keys=keys, values=values)

    def _check(self) -> None:
        """The kernels trust their operands, and would write past the end of other arrays."""
        keys, values, width = self.keys, self.values, native.panel_width(self.isa)
        if keys.ndim == values.ndim == 5 and keys.dtype == values.dtype and holds_floats(keys):
            rows, size, capacity = keys.shape[:2], keys.shape[3], values.shape[3]
            expected = [
                (*rows, math.ceil(a / width), b, width)
                for a, b in [(capacity, size), (size, capacity)]
            ]
            if [keys.shape, values.shape] == expected:
                return
        raise ModelError(
            f"A cache of {array_type(keys)} and {array_type(values)} is not in the layout of the "
            "CPU kernels. Make it with this model's init_cache."
        )
