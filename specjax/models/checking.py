"""Whether a model's leaves are still the weights that its config describes.

JAX rebuilds a pytree around any leaves, such as shardings or None, so a model cannot check them as
it is made. They are checked when a pass is traced, which is once for each set of shapes.
"""

from flax import traverse_util
from jaxtyping import PyTree

from specjax.errors import ModelError
from specjax.models.config import Config
from specjax.models.sharding import Layout
from specjax.ops.leaves import array_type, holds_floats
from specjax.ops.packed import Packed
from specjax.ops.reordered import Reordered
from specjax.ops.weights import Compressed


def check_weights(model: str, config: Config, weights: PyTree, layout: Layout | None) -> None:
    """Refuses a weight of another shape, dtype or format. `model` is the name for the message."""
    for path, weight in traverse_util.flatten_dict(weights).items():
        name = ".".join(map(str, path))
        if fault := _format_fault(weight) or _shape_fault(config, name, weight.shape, layout):
            raise ModelError(
                f"The weight {name} does not fit {model}: {fault}. Leaves can be moved only "
                "between models with one config, backend and quantize. To change a weight's "
                "dtype or values, load the model with backend='jax'."
            )


def _format_fault(weight: object) -> str | None:
    weight = weight.matrix if isinstance(weight, Reordered) else weight
    if isinstance(weight, Packed | Compressed):
        return weight.fault()
    return None if holds_floats(weight) else f"it is {array_type(weight)}, not an array of floats"


def _shape_fault(
    config: Config, name: str, found: tuple[int, ...], layout: Layout | None
) -> str | None:
    module, kind = name.split(".")[-2:]
    rows, *inputs = config.of_tensor(name).weight_shape(module)
    if module == "positions" and found:  # a context may have been shortened
        rows = max(rows, found[0])
    if layout:
        rows = len(layout.order(config, name, rows))
    expected = (rows, *inputs) if kind == "weight" else (rows,)
    return None if tuple(found) == expected else f"its shape is {found}, not {expected}"
