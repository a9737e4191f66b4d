"""A model's empty cache, in which each layer has the state that suits its kind."""

import jax

from specjax import ops
from specjax.models.config import Config
from specjax.models.decoder import Cache
from specjax.models.layers import MIXERS
from specjax.ops import fused
from specjax.ops.caches import CacheShape, LayerState
from specjax.placement import Placement


def empty_cache(
    config: Config,
    batch: int,
    capacity: int,
    dtype: str,
    rings: bool,
    kernel: str,
    placement: Placement,
) -> Cache:
    """With `rings`, a layer that has a sliding window keeps little more than that."""
    shape = CacheShape(batch, config.kv_heads, capacity, config.head_size, dtype, placement.shards)
    states = _states if placement.mesh is None else _states_on_mesh
    return states(shape, config, rings, kernel, placement)


def _states(
    shape: CacheShape, config: Config, rings: bool, kernel: str, placement: Placement
) -> Cache:
    last = max(config.layers_with_keys, default=None)

    def empty(layer: int) -> LayerState | None:
        if recurrent := config.kind(layer).recurrent:
            backend = "jax" if kernel in fused.KERNELS else kernel
            return MIXERS[type(recurrent)].empty(config, shape.batch, backend)
        if (sizes := config.of_layer(layer)).projections == "q":
            return None
        heads = max(sizes.kv_heads, placement.shards)
        own = shape._replace(heads=heads, head_size=sizes.head_size, last_layer=layer == last)
        if rings and (window := config.window(layer)) and window < config.context_length:
            return ops.empty_ring(own, window, kernel, placement.platform)
        return ops.empty_cache(own, kernel, placement.platform)

    return placement.by_rows(tuple(map(empty, range(config.layers))))


_states_on_mesh = jax.jit(_states, static_argnums=range(5))
