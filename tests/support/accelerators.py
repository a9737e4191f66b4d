"""The accelerators' code paths, run on a CPU."""

import contextlib
import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp

from specjax.pytrees import register_distinct
from specjax.testing.table import Table


@register_distinct
@dataclass(frozen=True)
class GpuTable(Table):
    """Its rounds take a GPU's form."""

    platform = "gpu"


def card(platform="gpu", compute_capability="9.0"):
    return SimpleNamespace(platform=platform, compute_capability=compute_capability)


def on_a_gpu(model, attention=None):
    """For use within `gpu`."""
    return replace(model, placement=replace(model.placement, platform="gpu"), attention=attention)


@contextlib.contextmanager
def gpu():
    """Models keep the platform that they are given, and cuDNN has a stand-in."""
    real = jax.nn.dot_product_attention

    def attention(*arrays, implementation, **options):
        if implementation == "cudnn":
            return like_cudnn(*arrays, **options)
        return real(*arrays, implementation=implementation, **options)

    with (
        mock.patch("specjax.placement.device_of", lambda arrays: None),
        mock.patch("jax.nn.dot_product_attention", attention),
    ):
        yield


def like_cudnn(queries, keys, values, mask, scale, query_seq_lengths, key_value_seq_lengths):
    """As harsh as the kernel may be: it adds its mask, and reads past a row's length too."""
    keys, values = (x.repeat(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
    scores = scale * jnp.einsum("btnh,bsnh->bnts", queries, keys, preferred_element_type="float32")
    seen = (jnp.arange(keys.shape[1]) < key_value_seq_lengths[:, None])[:, None, None]
    scores += jnp.where(seen if mask is None else seen & mask, 0, -(2.0**41))
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), values).astype(queries.dtype)


@contextlib.contextmanager
def tpu_interpreter():
    """Runs the TPU's own kernel. The interpreter has no masked store, so that becomes a select."""
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    def store(ref, value, *, mask):
        ref[...] = jnp.where(mask, value, ref[...])

    interpreted = functools.partial(pallas.pallas_call, interpret=True)
    with (
        mock.patch.object(pallas, "pallas_call", interpreted),
        mock.patch.object(tpu, "store", store),
    ):
        yield
    ragged_paged_attention.clear_cache()  # or a later export would find the interpreted kernel
