"""Short loops inside a round."""

from collections.abc import Callable

from jax import lax
from jaxtyping import PyTree


def short_scan(step: Callable[..., PyTree], carry: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, unrolled on an accelerator.

    A GPU's loops are run by the host, and each one cuts the round's CUDA graph in two. A CPU loses
    nothing by a loop, and compiles it sooner.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.scan(step, carry, xs),
        default=lambda: lax.scan(step, carry, xs, unroll=True),
    )
