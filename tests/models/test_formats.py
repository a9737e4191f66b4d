"""A new weight format is one class and one entry in the registry."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.cli.flags import Models
from specjax.cli.pair import Pair
from specjax.mesh import spec
from specjax.models.checkpoint import Checkpoint
from specjax.models.loading import Storage
from specjax.ops.formats import FORMATS
from specjax.ops.weights import Quantized
from tests.support.rollout import logits_of

TOKENS = list(range(30))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed(Quantized):
    """It loses nothing, so the model is the same. Its array is not cut as the default would."""

    columns: jax.Array

    bits = 32

    @property
    def shape(self):
        return self.columns.shape[::-1]

    @classmethod
    def pack(cls, matrix):
        return cls(matrix.T)

    def multiply(self, x):
        return x @ self.columns

    def take_rows(self, ids):
        return jnp.take(self.columns.T, ids, axis=0, mode="clip")

    def specs(self, mesh, axes):
        return Transposed(spec(mesh, axes[::-1], self.columns.shape))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", Transposed)


def test_it_loads_from_the_commands_flags_and_decodes(folders, tiny):
    model, _ = Pair.open(Models(str(folders["llama"]), quantize="toy")).load()
    assert isinstance(model.tensors()["layers.0.qkv.weight"], Transposed)
    tokens = specjax.generate(model, TOKENS[:20], max_new_tokens=10).tokens
    logits = np.asarray(logits_of(tiny("llama"), TOKENS[:20] + tokens))
    assert tokens == logits[19:-1].argmax(-1).tolist()


def test_it_is_sharded_as_it_says(folders, tiny):
    model = specjax.load(folders["gpt2"], quantize="toy", mesh="model=2")
    assert model.tensors()["layers.0.up.weight"].columns.addressable_data(0).shape == (32, 64)
    assert isinstance(model.tensors()["positions.weight"], jax.Array)
    np.testing.assert_allclose(logits_of(model, TOKENS), logits_of(tiny("gpt2"), TOKENS), atol=1e-4)


@pytest.mark.parametrize("how", [{}, {"backend": "jax"}, {"mesh": "model=2"}])
def test_matrices_of_one_shape_are_packed_by_one_program(folders, compilations, how):
    specjax.load(folders["gpt2"], quantize="toy", **how)
    compilations.clear()
    specjax.load(folders["gpt2"], quantize="toy", **how)
    assert not compilations


def test_the_check_of_memory_asks_the_format(folders):
    checkpoint = Checkpoint.open(folders["llama"])
    sizes = [
        Storage.choose("bfloat16", q, "jax").size(checkpoint, 0) for q in ("int8", None, "toy")
    ]
    assert sizes == [checkpoint.parameters * n for n in (1, 2, 4)]
