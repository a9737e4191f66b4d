"""From a gradient to the direction of an update. The rate is applied apart, by the clock."""

import math

import jax
import optax
from jaxtyping import Array, PyTree

from specjax.distill.stacks import is_matrix

_MUON_RMS = 0.2
"""About the size of an entry of Adam's update. Muon's are scaled to it, so that one rate serves
both (Liu et al., arXiv 2502.16982)."""
_MUON_MOMENTUM = 0.9
"""Below the usual 0.95, since a run may have only some dozens of steps."""


def _adam() -> optax.GradientTransformation:
    """The usual settings for language models."""
    return optax.scale_by_adam(b1=0.9, b2=0.95)


def _muon() -> optax.GradientTransformation:
    """Orthogonalised momentum for the layers' matrices (Jordan et al., 2024), else Adam."""

    def last_two_axes(weights: PyTree) -> PyTree:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-1, -2), weights)

    def as_large_as_adams(update: Array, _: None) -> Array:
        return update * (_MUON_RMS * math.sqrt(max(update.shape[-2:])))

    def labels(weights: dict[str, Array]) -> dict[str, str]:
        inner = {name for name in weights if name.startswith(("layers.", "stacks."))}
        return {n: "muon" if n in inner and is_matrix(n, w) else "adam" for n, w in weights.items()}

    muon = optax.contrib.scale_by_muon(beta=_MUON_MOMENTUM, weight_dimension_numbers=last_two_axes)
    scaled = optax.chain(muon, optax.stateless_with_tree_map(as_large_as_adams))
    return optax.partition({"muon": scaled, "adam": _adam()}, labels)


OPTIMIZERS = {
    name: optax.chain(optax.clip_by_global_norm(1.0), make())
    for name, make in {"adam": _adam, "muon": _muon}.items()
}
