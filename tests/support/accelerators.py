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


class Gpu:
    """A CPU that passes for a GPU, in all but `jax.device_put`."""

    platform, compute_capability, device_kind = "gpu", "9.0", "card"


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
        mock.patch("specjax.ops.flash_decoding.kernel", with_log_sums),
    ):
        yield


def like_cudnn(queries, keys, values, mask, scale, key_value_seq_lengths=None, **options):
    lengths = key_value_seq_lengths
    lengths = jnp.full(len(keys), keys.shape[1]) if lengths is None else lengths
    mask = jnp.tril(mask) if options.get("is_causal") else mask
    return _harshly(scale, queries, keys, values, lengths, mask)[0]


def with_log_sums(scale, queries, keys, values, lengths, mask):
    """A query that sees nothing gets NaN."""
    attended, log_sums = _harshly(scale, queries, keys, values, lengths, mask)
    blind = log_sums < -(2.0**40)
    attended = jnp.where(blind.swapaxes(1, 2)[..., None], jnp.nan, attended)
    return attended, jnp.where(blind, jnp.nan, log_sums)


def _harshly(scale, queries, keys, values, lengths, mask):
    """As harsh as the kernel may be: it adds its mask, and reads past a row's length too."""
    keys, values = (x.repeat(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
    scores = scale * jnp.einsum("btnh,bsnh->bnts", queries, keys, preferred_element_type="float32")
    seen = (jnp.arange(keys.shape[1]) < lengths[:, None])[:, None, None]
    scores += jnp.where(seen if mask is None else seen & mask, 0, -(2.0**41))
    attended = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), values)
    return attended.astype(queries.dtype), jax.nn.logsumexp(scores, -1)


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
