"""Linear layers and attention: their definition in JAX, and the CPU kernels that stand in for it.

The format of a weight or a cache decides which of the two runs.
"""

from specjax.ops.attention import PADDING, KeyValues, Segments, attention, empty_cache
from specjax.ops.linear import Activation, Norm, linear, take_rows, unpack
from specjax.ops.weights import Packed, Quantized, Weight, prepare

__all__ = [
    "PADDING",
    "Activation",
    "KeyValues",
    "Norm",
    "Packed",
    "Quantized",
    "Segments",
    "Weight",
    "attention",
    "empty_cache",
    "linear",
    "prepare",
    "take_rows",
    "unpack",
]
