"""Linear layers and attention: their definition in JAX, and the kernels that stand in for it.

The format of a weight or a cache decides which of the two runs.
"""

from specjax.ops.attention import empty_cache, empty_ring
from specjax.ops.block import PADDING, Block
from specjax.ops.caches import Segments, take_row
from specjax.ops.linear import linear, normalize, prepare, take_rows, unpack
from specjax.ops.pointwise import Activation, Norm, peak, soft_cap
from specjax.ops.states import (
    commit,
    copy_row,
    earliest,
    lend_row,
    move,
    reads_only_live,
    restarted,
    return_row,
    states_in,
)
from specjax.ops.weights import Weight
