"""The one form that published quantised matrices take, in plain JAX and in the CPU kernels."""

import jax
import ml_dtypes
import numpy as np
import pytest

from specjax import ops
from specjax.ops.formats.coded import BITS, Coded
from specjax.ops.packed import Arena
from specjax.ops.pointwise import Fused

OUTPUTS, INPUTS, GROUP = 70, 600, 24
"""No panel, block or group ends where another does."""
FLOATS = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": ml_dtypes.float8_e4m3fn}


@pytest.mark.parametrize("code", BITS)
def test_every_code_keeps_its_value(any_backend, code):
    random, levels = np.random.default_rng(0), 2 ** BITS[code]
    codes = random.integers(levels, size=(OUTPUTS, INPUTS), dtype=np.uint8)
    codes[(codes % 128 == 127) & (code == "e4m3")] = 0  # its NaN
    scales = random.uniform(0.5, 1, (OUTPUTS, INPUTS // GROUP)).astype("f") / levels
    zeros = None if code in FLOATS else random.integers(levels, size=scales.shape, dtype=np.uint8)
    numbers = codes.view(FLOATS.get(code, np.uint8)).astype("f")
    matrix = (numbers - (0 if zeros is None else zeros.repeat(GROUP, 1))) * scales.repeat(GROUP, 1)

    stored = codes[:, ::2] | codes[:, 1::2] << 4 if levels == 16 else codes
    coded = Coded(np.ascontiguousarray(stored), scales, zeros, code)
    held = (
        jax.device_put(coded) if any_backend == "jax" else coded.for_kernels(any_backend, Arena(0))
    )
    np.testing.assert_array_equal(ops.unpack(held), matrix)
    for rows in 1, 30:
        x = random.normal(size=(rows, INPUTS)).astype("f")
        found = jax.jit(ops.linear, static_argnums=3)(x, held, np.ones(rows, bool), Fused())
        np.testing.assert_allclose(found, x @ matrix.T, atol=1e-3)
