"""Which of a model's weights are trained. A smaller part makes a step and a checkpoint cheaper."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from specjax.distill import stacks
from specjax.distill.adapters import Adapted
from specjax.models.config import Config

Arrays = dict[str, np.ndarray]


class Part(NamedTuple):
    """The norms and biases of the chosen layers are always trained, and so is the final norm."""

    embeddings: bool = False
    matrices: bool = False
    rank: int = 0
    """That of the adapter which each matrix gets, if it is not trained itself."""
    layers: float = 1.0
    """The share of the layers that is chosen, counting from the last."""

    def runs(self, config: Config) -> list[range]:
        return stacks.like_layers(config, self._first_layer(config))

    def trains(self, config: Config, name: str, weight: np.ndarray) -> bool:
        """Whether one of the decoder's own weights is trained directly."""
        if not name.startswith("layers."):
            return self.embeddings or weight.ndim == 1
        chosen = int(name.split(".")[1]) >= self._first_layer(config)
        return chosen and (self.matrices or weight.ndim == 1)

    def initial(self, config: Config, given: Arrays, seed: int) -> Arrays:
        """The arrays to train. The whole model keeps the names that stored checkpoints have.

        An adapter's A is noise of unit gain and its B is zero, so it starts by changing nothing.
        """
        if self.embeddings:
            return given
        own, rng = dict[str, np.ndarray](), np.random.default_rng(seed)
        for name, weight in sorted(given.items()):
            if self.trains(config, name, weight):
                own[name] = weight
            elif self.rank and name.startswith("layers."):
                outputs, inputs = weight.shape
                noise = rng.standard_normal((self.rank, inputs), np.float32)
                own[f"{name}.a"] = noise / np.float32(math.sqrt(inputs))
                own[f"{name}.b"] = np.zeros((outputs, self.rank), np.float32)
        return stacks.stacked(own, self.runs(config), np.stack)

    def merged(self, config: Config, trained: Mapping[str, PyTree], given: Arrays) -> Arrays:
        """The whole model, with what was trained in its place and each adapter added in."""
        own = stacks.unstacked({n: np.asarray(w) for n, w in trained.items()}, self.runs(config))
        return {
            name: w + own[f"{name}.b"] @ own[f"{name}.a"]
            if f"{name}.a" in own
            else own.get(name, w)
            for name, w in given.items()
        }

    def _first_layer(self, config: Config) -> int:
        return config.layers - math.ceil(self.layers * config.layers)


PARTS = {
    "all": Part(embeddings=True, matrices=True),
    "adapters": Part(rank=16),
    "last-layers": Part(matrices=True, layers=1 / 3),
    "norms": Part(),
}


def with_adapters(weights: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The weights with each adapter joined to its matrix."""
    return {
        name: Adapted(w, weights[f"{name}.a"], weights[f"{name}.b"])
        if f"{name}.a" in weights
        else w
        for name, w in weights.items()
        if not name.endswith((".a", ".b"))
    }
