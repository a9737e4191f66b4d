"""Attention through the CPU kernels."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from specjax.ops import native
from specjax.ops.heads import PADDING, Heads, Mixed, Positions

MAX_HEAD_SIZE = 256  # kBlock in multiply.h


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels:
    """One layer's cache, in the panels of an instruction set's kernels."""

    keys: Array
    values: Array
    isa: str = field(metadata={"static": True})

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, size: int, dtype: DTypeLike, isa: str
    ) -> "Panels":
        width = native.panel_width(isa)
        return cls(
            jnp.zeros((batch, heads, math.ceil(capacity / width), size, width), dtype),
            jnp.zeros((batch, heads, math.ceil(size / width), capacity, width), dtype),
            isa,
        )

    def attend(self, qkv: Array, positions: Positions, heads: Heads) -> tuple[Mixed, "Panels"]:
        batch, kv_heads, _, size, _ = self.keys.shape
        group = qkv.shape[-1] // (kv_heads * size) - 2
        rotary = None if heads.frequencies is None else jnp.asarray(heads.frequencies)
        (q_scale, epsilon), (k_scale, _) = map(native.rms_operands, (heads.q_norm, heads.k_norm))
        native.check_shapes(
            (qkv, (batch, positions.shape[1], (group + 2) * kv_heads * size)),
            (positions, qkv.shape[:2]),
            (rotary, (size // 2,)),
            (q_scale, (size,)),
            (k_scale, (size,)),
        )
        if size > MAX_HEAD_SIZE:
            raise ValueError(
                f"The kernels take heads of up to {MAX_HEAD_SIZE} features, not {size}."
            )
        mixed, keys, values = jax.ffi.ffi_call(
            "specjax_attention",
            (
                jax.ShapeDtypeStruct((*positions.shape, group * kv_heads * size), jnp.float32),
                jax.ShapeDtypeStruct(self.keys.shape, self.keys.dtype),
                jax.ShapeDtypeStruct(self.values.shape, self.values.dtype),
            ),
            input_output_aliases={5: 1, 6: 2},
            vmap_method="sequential",
        )(
            native.operand(qkv),
            positions.astype(jnp.int32),
            *map(native.operand, (rotary, q_scale, k_scale)),
            self.keys,
            self.values,
            isa=self.isa,
            format=native.format_code(self.keys.dtype),
            scale=np.float32(heads.scale),
            cap=np.float32(heads.cap or 0),
            epsilon=epsilon,
            window=np.int64(heads.window or PADDING),
        )
        return mixed, Panels(keys, values, self.isa)
