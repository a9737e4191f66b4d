"""A block with its own cache indices and mask, against each of its paths read as a chain."""

import contextlib

import jax
import numpy as np
import pytest

import specjax
from specjax import ops
from specjax.models import as_target
from specjax.ops.caches import CacheShape
from specjax.ops.definition import Attention
from tests.support.accelerators import gpu, on_a_gpu
from tests.support.rollout import logits_of
from tests.support.table import Recurrent

PAD = ops.PADDING
PARENTS = [None, 0, 0, 1, 2, 2, 3, 6, 7, 8, 9, 10, 11]
"""Its longest path has 10 nodes, so Gemma's window of 8 also ends inside the block."""
NODES = len(PARENTS)
TEXT = np.random.default_rng(0).integers(256, size=40)
GPU_KERNELS = {"gpu": None, "cudnn": "cudnn"}
CONTEXTS = np.array([[12], [3]])


def path(node):
    return [] if node is None else [*path(PARENTS[node]), node]


ANCESTORS = np.array([[j in path(i) for j in range(NODES)] for i in range(NODES)])
DEPTHS = ANCESTORS.sum(1) - 1


@jax.jit
def after_a_context(model, block):
    """The cache also holds stale entries past each row's context, as after a rejected draft."""
    tokens, positions = np.tile(TEXT, (2, 1)), np.tile(np.arange(len(TEXT)), (2, 1))
    cache = model(tokens, positions, model.init_cache(2, len(TEXT)))[1]
    return model.read_block(block, cache).logits


def as_a_chain(model, context, tokens):
    text = np.concatenate([TEXT[:context], tokens])
    return np.asarray(logits_of(model, np.resize(text, len(TEXT))))[len(text) - 1]


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("gemma", "cpu"),
        ("gemma", "kernels"),
        ("gemma", "gpu"),
        ("llama", "cudnn"),
        ("gpt2", "data=2,model=2"),
    ],
)
def test_a_tree_gives_the_logits_of_each_of_its_paths(tiny, name, where):
    """The nodes are stored in reverse with gaps, and the second row's last one is padding."""
    tokens = np.random.default_rng(1).integers(256, size=(2, NODES))
    positions, indices = CONTEXTS + DEPTHS, CONTEXTS + 2 * np.arange(NODES)[::-1]
    indices[1] -= 2
    positions[1, -1], indices[1, -1] = PAD, 0
    tree = ops.Block(tokens, positions, indices, np.stack([ANCESTORS] * 2))
    model = (
        tiny(name, mesh=where)
        if "=" in where
        else tiny(name, None if where == "kernels" else "jax")
    )
    with gpu() if where in GPU_KERNELS else contextlib.nullcontext():
        model = on_a_gpu(model, GPU_KERNELS[where]) if where in GPU_KERNELS else model
        found = np.asarray(after_a_context(model, tree))
    assert np.isfinite(found).all()
    for row, node in np.argwhere(positions < PAD):
        expected = as_a_chain(tiny(name, "jax"), CONTEXTS[row, 0], tokens[row, path(node)])
        np.testing.assert_allclose(found[row, node], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"indices": [[3, 2]]}, [[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]]),
        ({"mask": [[[True, True], [False, True]]]}, [[1, 1, 1, 1, 0], [1, 1, 0, 1, 0]]),
    ],
)
def test_either_of_the_indices_and_the_mask_may_be_left_out(own, expected):
    at = np.array([[2, 3]])
    block = ops.Block(at, at, **{name: np.array(value) for name, value in own.items()})
    assert jax.jit(lambda block: block.sees(5, None))(block)[0].tolist() == expected


ONE = np.zeros((1, 1), np.int32)
OWN_BLOCKS = ops.Block(ONE, ONE, indices=ONE), ops.Block(ONE, ONE, mask=np.ones((1, 1, 1), bool))


@pytest.mark.parametrize("window", [None, 9])
def test_each_instruction_set_takes_any_mask_across_its_blocks_of_keys(isa, window):
    """The context was only stored, and the block's indices lie on both sides of 256."""
    random, how = np.random.default_rng(0), Attention(0.3, np.float32([1, 0.1]), window)
    context, qkv = random.normal(size=(2, 250, 32)), random.normal(size=(2, 7, 64))
    positions = np.array([[250], [249]]) + np.arange(7)
    indices = 250 + 2 * np.stack([random.permutation(7) for _ in range(2)])
    block = ops.Block(positions, positions, indices, (random.random((2, 7, 7)) < 0.5))
    at = np.tile(np.arange(250), (2, 1))

    @jax.jit(static_argnums=0)
    def attend(kernel):
        cache = ops.empty_cache(CacheShape(2, 2, 300, 8, "float32"), kernel)
        cache = cache.store(jax.numpy.asarray(context), ops.Block(at, at), how)
        return cache.attend(jax.numpy.asarray(qkv), jax.tree.map(jax.numpy.asarray, block), how)[0]

    np.testing.assert_allclose(attend(isa), attend("jax"), atol=1e-4)


def test_the_tpus_kernel_refuses_one():
    def attend():
        cache = ops.empty_cache(CacheShape(1, 1, 8, 8, "bfloat16"), "pallas")
        return cache.attend(np.zeros((1, 1, 24)), OWN_BLOCKS[0], Attention(1))

    with pytest.raises(specjax.ModelError, match=r"TPU.*attention='xla'"):
        jax.eval_shape(attend)


def test_a_users_model_with_no_read_tree_refuses_one():
    with pytest.raises(specjax.ModelError, match=r"The model \w+ cannot take a block"):
        as_target(Recurrent(np.eye(4))).read_block(OWN_BLOCKS[1], ())
