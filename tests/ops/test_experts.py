"""A mixture of experts, in the CPU kernels and in plain JAX, against a loop in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import ops
from specjax.ops import grouped
from specjax.ops.experts import Mixture, mixture

COUNT, CHOSEN, WIDTH, HIDDEN = 5, 2, 72, 20
"""No expert but the first starts at the edge of a panel."""
RANDOM = np.random.default_rng(0)
UP = RANDOM.normal(size=(COUNT * 2 * HIDDEN, WIDTH)).astype("f") / 8
DOWN = RANDOM.normal(size=(COUNT * WIDTH, HIDDEN)).astype("f") / 4
X, LOGITS = (RANDOM.normal(size=(500, size)).astype("f") for size in (WIDTH, COUNT))


@jax.jit(static_argnames="normalized")
def run(up, down, x, logits, live, normalized=True):
    norm = ops.Norm("rms", 0.0, jnp.ones(WIDTH))
    return mixture(Mixture(up, down, CHOSEN, normalized, norm, "swiglu", 0.5), x, logits, live, x)


def by_loop(x, logits, normalized=True):
    chosen = np.argsort(-logits, kind="stable")[:CHOSEN]
    weights = np.exp(logits) / np.exp(logits[chosen] if normalized else logits).sum()
    total = x.copy()
    for e in chosen:
        gates, values = UP.reshape(COUNT, 2, HIDDEN, WIDTH)[e] @ (x / np.sqrt((x * x).mean()))
        hidden = gates / (1 + np.exp(-gates)) * values
        total += 0.5 * weights[e] * DOWN.reshape(COUNT, WIDTH, HIDDEN)[e] @ hidden
    return total


@pytest.mark.parametrize(
    ("rows", "normalized", "quantize", "tolerance"),
    [
        (1, True, None, 1e-5),
        (500, False, None, 1e-5),
        (9, True, "int8", 0.05),
        (9, True, "int4", 0.3),
    ],
)
def test_it_follows_the_definition(any_backend, rows, normalized, quantize, tolerance):
    weights = (ops.prepare(w, any_backend, quantize) for w in (UP, DOWN))
    x, logits = X[:rows], LOGITS[:rows].round()  # with many ties
    expected = [by_loop(*row, normalized) for row in zip(x, logits, strict=True)]
    found = run(*weights, x, logits, np.ones(rows, bool), normalized)
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_an_expert_that_no_live_row_chose_has_no_effect(backend):
    up, logits = UP.copy(), LOGITS[:9].copy()
    up[-2 * HIDDEN :], logits[:, -1], logits[0, -1] = np.nan, -9, 9
    weights = (ops.prepare(w, backend) for w in (up, DOWN))
    assert np.isfinite(run(*weights, X[:9], logits, np.arange(9) > 0)).all()


def test_a_rows_bits_do_not_depend_on_the_other_rows(isa):
    weights = [ops.prepare(w, isa) for w in (UP, DOWN)]
    many, one = (run(*weights, X[:n], LOGITS[:n], np.ones(n, bool)) for n in (500, 1))
    np.testing.assert_array_equal(many[:1], one)


def test_the_gradient_reaches_the_chosen_experts_alone():
    gradient = jax.grad(lambda up: run(up, DOWN, X[:1], LOGITS[:1], np.ones(1, bool)).sum())(UP)
    reached = np.flatnonzero(np.abs(gradient).reshape(COUNT, -1).sum(-1))
    assert set(reached) == set(np.argsort(-LOGITS[0])[:CHOSEN])


def test_the_gpus_kernel_is_exact_when_it_is_interpreted():
    assert grouped.largest_error(interpret=True) == 0
