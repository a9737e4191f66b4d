import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from specjax.distill import losses

P, Q = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.2, 0.1, 0.3, 0.4])
ALPHA, SHARE = 0.5, np.exp(-1.5)
VALUES = {
    "kl": entropy(P, Q),
    "reverse-kl": entropy(Q, P),
    "js": jensenshannon(P, Q) ** 2,
    "tv": np.abs(P - Q).sum() / 2,
    "log-alpha": -np.log(ALPHA),
    "hybrid": SHARE * entropy(P, Q) + (1 - SHARE) * (1 - ALPHA),
    "dspark": 0.1 * entropy(P, Q) + 0.9 * np.abs(P - Q).sum(),
}
each = pytest.mark.parametrize("name", losses.BY_NAME)


def of_logits(name, kept=True):
    def loss(logits):
        log_q = jax.nn.log_softmax(jnp.where(kept, logits, -jnp.inf))
        return losses.BY_NAME[name](jnp.log(P), log_q)

    return jax.jit(loss)


@each
def test_values(name):
    assert float(of_logits(name)(jnp.log(Q))) == pytest.approx(VALUES[name], rel=1e-5)
    assert float(of_logits(name)(jnp.log(P))) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", ["kl", "reverse-kl", "js", "tv", "log-alpha"])
def test_gradients_match_finite_differences_with_a_token_trimmed(name):
    kept = np.array([True, False, True, True])
    check_grads(of_logits(name, kept), (jnp.log(Q),), order=1, modes=["rev"], eps=1e-2)


def test_the_hybrids_share_has_no_gradient():
    kl, tv, hybrid = (jax.grad(of_logits(name))(jnp.log(Q)) for name in ("kl", "tv", "hybrid"))
    np.testing.assert_allclose(kl, Q - P, atol=1e-6)
    np.testing.assert_allclose(hybrid, SHARE * kl + (1 - SHARE) * tv, atol=1e-6)


def test_a_trimmed_draft_is_judged_on_all_of_p_but_taught_its_kept_part():
    log_q = jnp.log(jnp.array([0.0, 0.6, 0.3, 0.1]))
    assert float(losses.acceptance(jnp.log(P), log_q)) == pytest.approx(0.5)
    assert float(losses.forward_kl(jnp.log(P), log_q)) == pytest.approx(0, abs=1e-6)
    other = jnp.log(jnp.array([0.0, 0.2, 0.3, 0.5]))
    kept_mass, kl = 0.5, entropy(P[1:], np.exp(other[1:]))
    assert float(losses.forward_kl(jnp.log(P), other)) == pytest.approx(kept_mass * kl, rel=1e-5)
