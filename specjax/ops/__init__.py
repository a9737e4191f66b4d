"""Linear layers and attention: their definition in JAX, and the CPU kernels that stand in for it.

The format of a weight or a cache decides which of the two runs.
"""

from specjax.ops.attention import attention, empty_cache, inner_layer, lend_row, return_row
from specjax.ops.block import Block
from specjax.ops.caches import Segments
from specjax.ops.heads import PADDING, Heads
from specjax.ops.linear import linear, take_rows, unpack
from specjax.ops.peaks import peak
from specjax.ops.pointwise import Activation, Norm, soft_cap
from specjax.ops.weights import Packed, Quantized, SomeInputs, SomeOutputs, Weight, prepare

__all__ = [
    "PADDING",
    "Activation",
    "Block",
    "Heads",
    "Norm",
    "Packed",
    "Quantized",
    "Segments",
    "SomeInputs",
    "SomeOutputs",
    "Weight",
    "attention",
    "empty_cache",
    "inner_layer",
    "lend_row",
    "linear",
    "peak",
    "prepare",
    "return_row",
    "soft_cap",
    "take_rows",
    "unpack",
]
