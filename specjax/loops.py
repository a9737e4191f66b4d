"""Short loops inside a round."""

from collections.abc import Callable
from typing import Any

from jax import lax


def short_scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any) -> tuple[Any, Any]:
    """`lax.scan`, unrolled on an accelerator.

    A GPU's loops are run by the host, and each one cuts the round's CUDA graph in two. A CPU loses
    nothing by a loop, and compiles it sooner.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.scan(step, carry, xs),
        default=lambda: lax.scan(step, carry, xs, unroll=True),
    )
