import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import ops
from specjax.ops import nibbles
from specjax.ops.formats import int4
from specjax.ops.formats.int4 import Int4
from tests.ops.test_linear import linear


def heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(5, shape).astype(np.float32)


def rounded(matrix, backend):
    return np.asarray(ops.unpack(ops.prepare(matrix, backend, "int4")))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_kernels_round_as_the_definition_does(isa, dtype):
    """A near-tie between two factors, or two levels, may fall either way."""
    matrix = heavy_tailed(70, 300).astype(jnp.dtype(dtype))
    assert np.isclose(rounded(matrix, isa), rounded(matrix, "jax"), rtol=1e-5).mean() > 0.99


def test_it_is_closer_than_q4_0_in_as_many_bytes(any_backend):
    matrix = heavy_tailed(64, 1024)
    groups = matrix.reshape(-1, 32)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    q4_0 = np.round(groups / steps).clip(-8, 7) * steps
    assert np.var(rounded(matrix, any_backend) - matrix) < 0.8 * np.var(q4_0 - groups)
    held = sum(x.nbytes for x in jax.tree.leaves(ops.prepare(matrix, any_backend, "int4")))
    assert held == matrix.size * 18 // 32 + 4 * len(matrix)


def test_a_very_large_weight_is_kept_and_so_are_the_other_groups(any_backend):
    matrix = np.ones((3, 64), np.float32)
    matrix[0, 5], matrix[1] = 100, 0
    expected = np.where(np.arange(64) < 16, 0, matrix[0])
    expected[5] = 100
    found = rounded(matrix, any_backend)
    np.testing.assert_allclose(found, [expected, matrix[1], matrix[2]], rtol=0.06)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_largest_sums_of_bytes_do_not_overflow(isa, quantize):
    """int8 multiplies Hadamard transforms, which for a lone value are all at the largest level."""
    signs = np.array([[1], [-1]], np.float32)
    extreme = signs * np.where((np.arange(256) % 64 == 0) | (quantize == "int4"), 1, 0)
    extreme = extreme.astype(np.float32)
    found = linear(extreme, ops.prepare(extreme, isa, quantize))
    np.testing.assert_allclose(found, extreme @ extreme.T, rtol=0.01)


@pytest.mark.parametrize("shape", [(1, 16, 32), (5, 96, 1536), (40, 64, 96)])
def test_the_gpus_kernel_gives_the_definitions_product_in_the_interpreter(shape):
    rows, outputs, inputs = shape
    weight, x = (
        ops.prepare(heavy_tailed(outputs, inputs), "jax", "int4"),
        heavy_tailed(rows, inputs),
    )
    assert nibbles.suits(rows, weight.pairs, weight.factors)
    kernel = jax.jit(functools.partial(nibbles.multiply, interpret=True))
    found = np.asarray(kernel(x, weight.pairs, weight.factors)) * np.asarray(weight.scales)
    np.testing.assert_allclose(found, linear(x, weight), rtol=0.01, atol=0.03 * inputs**0.5)


def test_a_gpu_whose_kernel_is_wrong_or_missing_is_refused(monkeypatch):
    cpu, gpu = jax.devices()[0], SimpleNamespace(platform="gpu", device_kind="card")
    trial, real = int4._trial_failure.__wrapped__, nibbles.multiply
    monkeypatch.setattr(int4, "_trial_failure", lambda _: trial(cpu))
    with pytest.raises(specjax.OptionError, match=r"does not work on this card.*Use int8"):
        Int4.check_device(gpu)
    monkeypatch.setattr(nibbles, "multiply", lambda x, *rest: real(x[::-1], *rest, interpret=True))
    with pytest.raises(specjax.OptionError, match="results are off"):
        Int4.check_device(gpu)
    monkeypatch.setattr(nibbles, "multiply", functools.partial(real, interpret=True))
    Int4.check_device(gpu)


def test_the_vocabulary_stays_at_int8(tiny):
    weights = tiny("llama", "jax", quantize="int4").tensors()
    kinds = [type(weights[f"{name}.weight"]).__name__ for name in ("embedding", "layers.0.up")]
    assert kinds == ["Int8", "Int4"]


def test_no_group_lies_on_two_devices():
    matrix = heavy_tailed(4, 48)
    weight = Int4.pack_in_shares(jnp.asarray(matrix), 2)
    assert (weight.shape, weight.factors.shape) == ((4, 48), (4, 6))
    assert np.std(np.asarray(ops.unpack(weight)) - matrix) < 0.1 * np.std(matrix)
    with pytest.raises(specjax.OptionError, match="3 inputs"):
        Int4.pack_in_shares(jnp.asarray(matrix), 16)


def test_it_can_be_differentiated_and_mapped():
    weight, x = ops.prepare(heavy_tailed(16, 32), "jax", "int4"), heavy_tailed(3, 32)
    found = jax.jit(jax.vmap(jax.grad(lambda row: weight.multiply(row).sum())))(x)
    expected = np.asarray(ops.unpack(weight)).sum(0)
    np.testing.assert_allclose(found, np.tile(expected, (3, 1)), atol=1e-4)
