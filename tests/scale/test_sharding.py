"""On the 8 simulated devices that conftest.py asks for."""

import math
import re

import jax
import numpy as np
import pytest

import specjax
from specjax import Options, verify
from specjax.decode.loop import NewRow, advance, refill
from specjax.distill.students import ModelStudent
from specjax.generation.sizing import empty_batch
from tests.support import checkpoints
from tests.support.rollout import logits_of

MIXED = "data=2,model=4"
SLOW = [pytest.param(mesh, marks=pytest.mark.real) for mesh in ("data=8", "model=2")]
PROMPTS = ["Hi", "A longer one", "abcabcabc", "4", "And a fifth"]


def bytes_on_a_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("mesh", [MIXED, *SLOW])
def test_greedy_tokens_are_those_of_one_device(tiny, mesh):
    """The models have 2 key-value heads, and a vocabulary that nothing divides."""
    options = {"draft": [tiny("near", mesh=mesh), "lookup"], "num_draft": 3, "batch_size": 3}
    found = specjax.generate_batch(tiny("llama", mesh=mesh), PROMPTS, max_new_tokens=30, **options)
    for prompt, out in zip(PROMPTS, found, strict=True):
        text = np.resize([*prompt.encode(), *out.tokens], 42)
        best = np.asarray(logits_of(tiny("llama"), text)).argmax(-1)[len(prompt) - 1 :]
        assert out.tokens == best[: len(out.tokens)].tolist()
    assert all(out.stats.accepted for out in found)


@pytest.mark.real
@pytest.mark.parametrize("held", [{}, {"backend": "jax"}, {"mesh": MIXED, "replicate": True}])
def test_a_whole_draft_with_auto_a_stream_and_a_cache(tiny, held):
    target, cache = tiny("llama", mesh=MIXED), specjax.PromptCache()
    options = {"draft": tiny("near", **held), "cache": cache, "max_new_tokens": 20}
    expected = specjax.generate(tiny("llama", "jax"), "Hello", max_new_tokens=20).tokens
    assert specjax.generate(target, "Hello", **options).tokens == expected
    *_, last = specjax.stream(target, "Hello", **options)
    assert (last.completion.tokens, last.completion.stats.cached_tokens) == (expected, 4)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "held"),
    [("head", {}), ("head", {"mesh": MIXED}), ("dspark", {}), ("dflash2", {"mesh": MIXED})],
)
def test_a_head_drafts_as_on_one_device(tiny, name, held):
    options = {"temperature": 2.0, "seed": 0, "num_draft": 3, "max_new_tokens": 20, "batch_size": 4}
    expected = specjax.generate_batch(tiny("llama", "jax"), PROMPTS, draft=tiny(name), **options)
    target, head = tiny("llama", mesh=MIXED), tiny(name, **held)
    found = specjax.generate_batch(target, PROMPTS, draft=head, **options)
    assert [out.tokens for out in found] == [out.tokens for out in expected]
    assert any(out.stats.accepted for out in found)


@pytest.mark.parametrize(
    ("name", "mesh", "quantize"),
    [("gemma", "model=4", None), ("gpt2", "model=2", "int8"), ("gpt2", "model=2", "int4")],
)
def test_other_families_and_formats_give_the_same_logits(tiny, name, mesh, quantize):
    whole, split = tiny(name, "jax", quantize=quantize), tiny(name, mesh=mesh, quantize=quantize)
    tokens = [*range(0, 259, 9), 258]
    np.testing.assert_allclose(logits_of(split, tokens), logits_of(whole, tokens), atol=5e-3)
    assert ModelStudent.fingerprint(split) == ModelStudent.fingerprint(whole)


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.real)])
def test_each_device_has_some_experts_and_all_of_a_recurrent_mixer(tiny, quantize):
    whole = tiny("hybrid", "jax", quantize=quantize)
    split, tokens = tiny("hybrid", mesh="data=2,model=2", quantize=quantize), list(range(0, 259, 9))
    np.testing.assert_allclose(logits_of(split, tokens), logits_of(whole, tokens), atol=5e-3)
    experts = [m.tensors()["layers.0.mixture.experts_up.weight"] for m in (whole, split)]
    assert bytes_on_a_device(experts[0]) == 2 * bytes_on_a_device(experts[1])


@pytest.mark.real
def test_a_hybrid_decodes_on_a_mesh_as_on_one_device(tiny):
    options = {"n": 2, "max_new_tokens": 30, "batch_size": 4}
    expected = specjax.generate_batch(tiny("hybrid", "jax"), PROMPTS, **options)
    target = tiny("hybrid", mesh="data=2,model=2")
    found = specjax.generate_batch(target, PROMPTS, draft=tiny("near hybrid", "jax"), **options)
    assert [out.tokens for out in found] == [out.tokens for out in expected]


@pytest.mark.parametrize(
    ("name", "message"),
    [("olmo", "over all heads"), ("gemma4", "different heads"), ("hybrid", "6 experts")],
)
def test_what_a_mesh_cannot_split_is_refused(tiny, name, message):
    with pytest.raises(specjax.OptionError, match=message):
        tiny(name, mesh="model=4")


def test_memory_on_a_device_falls_with_the_shards(tmp_path):
    folder = checkpoints.write_llama(tmp_path)
    models = [specjax.load(folder, mesh={"model": n}) for n in (1, 2, 4)]
    one, two, four = (bytes_on_a_device(model) for model in models)
    assert (two / one, four / one) == pytest.approx((0.5, 0.28), abs=0.02)
    spread = specjax.load(folder, mesh="data=4,model=2")
    whole, half, eighth = (bytes_on_a_device(m.init_cache(4, 64)) for m in (*models[:2], spread))
    assert whole == 2 * half == 8 * eighth


def moved(text):
    """The sizes of the arrays that pass between devices."""
    lines = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|collective-permute|all-reduce)\S*\(", text
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    chunk = "1,128,48"  # a prompt's activations, which are as large as one of the head's matrices
    return {math.prod(map(int, shape.split(","))) for shape in shapes if shape != chunk}


@pytest.mark.parametrize(
    ("name", "replicate"),
    [
        ("near", False),
        *(pytest.param(n, True, marks=pytest.mark.real) for n in ("near", "head", "dflash")),
    ],
)
def test_the_compiled_round_moves_no_weight_and_no_cache(tiny, name, replicate):
    target = tiny("llama", mesh=MIXED)
    draft = specjax.draft.drafter(tiny(name, mesh=MIXED, replicate=replicate), target)
    options, block = Options(num_draft=2).for_rows(2), verify.verifier("block")
    row = NewRow(1, np.zeros(2, np.uint32), np.zeros(509, np.int32), 2, None)
    state = empty_batch(target, draft, row, 2, 509, 0)
    arrays = jax.tree.leaves((target, draft, state.cache, state.draft))
    sizes = {x.size // n for x in arrays if x.ndim > 1 for n in (1, 2, 4, 8)}
    programs = [jax.jit(advance).lower(target, draft, block, options, state, 1)]
    if replicate:
        programs += [jax.jit(refill).lower(target, draft, state, row)]
    found = [moved(program.compile().as_text()) for program in programs]
    assert 3 * 260 in found[0], "the logits are gathered"
    assert sizes & set().union(*found) == set()


def test_a_mesh_that_does_not_divide_is_refused_with_those_that_do(folders):
    with pytest.raises(specjax.OptionError, match=r"model=8 does not divide.*do: 1, 2, 4\."):
        specjax.load(folders["llama"], mesh="model=8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "tensor=2"}, '"data" and "model"'),
        ({"mesh": "data=0"}, '"data" and "model"'),
        ({"mesh": "data=2,data=2"}, '"data" and "model"'),
        ({"mesh": 8}, '"data" and "model"'),
        ({"mesh": "data=16"}, "JAX has 8"),
        ({"mesh": "data=2", "backend": "native"}, "needs jax"),
        ({"attention": "cudnn"}, "needs a GPU"),
        ({"attention": "flash"}, "must be xla"),
    ],
)
def test_bad_options(folders, options, message):
    with pytest.raises(specjax.OptionError, match=message):
        specjax.load(folders["llama"], **options)


def test_a_mesh_of_jax_will_do_and_a_draft_needs_the_same(tiny):
    target = tiny("llama", mesh=jax.make_mesh((2, 4), ("model", "data")))
    assert dict(target.mesh.shape) == {"data": 4, "model": 2}
    with pytest.raises(specjax.OptionError, match="Give both the same"):
        specjax.generate(target, "Hi", draft=tiny("near", mesh=MIXED))
