import math
import re

import jax
import numpy as np
import pytest

import specjax
from specjax import Options, verify
from specjax.decode.loop import advance
from specjax.policies.per_draft import PerDraftPolicy
from tests.support.costs import costs
from tests.support.rollout import repeated, with_context

BLOCK = verify.verifier("block")


def shapes_of_state(target, draft, options, rows, policy):
    def start():
        given = jax.random.key(0), target, draft, *repeated([1, 2, 3], rows), options
        return specjax.init(*given, capacity=700, policy=policy)

    return jax.eval_shape(start)


def test_new_values_compile_nothing(tiny, compilations):
    target, draft = tiny("llama"), tiny("near")
    specjax.generate(target, "Hi", draft=draft, num_draft=4, max_new_tokens=4)
    compilations.clear()
    for options in [
        {"temperature": 0.7, "seed": 1},
        {"temperature": 1, "top_k": 5, "top_p": 0.9},
        {"max_new_tokens": 300, "stop_tokens": [1, 2, 3]},
        {"min_p": 0.1, "min_new_tokens": 3, "logit_bias": {1: -2.0, 7: 3.0}, "stop": "ab"},
        {"repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.3},
    ]:
        specjax.generate(target, "A longer prompt. " * 10, draft=draft, num_draft=4, **options)
    specjax.generate(tiny("far"), "Other weights", draft=target, num_draft=4)
    assert not compilations
    jax.jit(lambda x: x + 1)(0)
    assert compilations, "a new program is noticed"


def test_many_prompts_of_many_lengths_share_their_programs(tiny, compilations):
    random, options = (
        np.random.default_rng(0),
        {"draft": "lookup", "num_draft": 2, "max_new_tokens": 3},
    )
    prompts = [random.integers(256, size=random.integers(1, 100)) for _ in range(200)]
    specjax.generate_batch(tiny("llama"), prompts[:8], **options)
    assert len(compilations) <= 4
    compilations.clear()
    assert len(specjax.generate_batch(tiny("llama"), prompts, **options)) == 200
    assert not compilations


@pytest.mark.parametrize(
    ("backend_name", "program", "rows", "dtype"),
    [
        ("jax", specjax.step, 3, "bfloat16"),
        (None, advance, 1, "float32"),
        pytest.param("jax", advance, 1, "float32", marks=pytest.mark.real),
    ],
)
@pytest.mark.usefixtures("all_widths")
def test_a_round_copies_no_cache(tiny, backend_name, dtype, program, rows):
    target, draft = (tiny(name, backend_name, dtype=dtype) for name in ("llama", "near"))
    target, draft = (with_context(model, 1024) for model in (target, draft))
    draft, options = specjax.draft.drafter(draft, target), Options().for_rows(rows)
    policy = PerDraftPolicy.start(costs(1, 1, k=4)) if program is advance else None
    state = shapes_of_state(target, draft, options, rows, policy)
    rounds = [np.int32(1)] * (program is advance)
    lowered = jax.jit(program, donate_argnames="state").lower(
        target, draft, BLOCK, options, state, *rounds
    )
    copied = re.findall(r"\[([\d,]+)\]\S* (?:copy|convert)\(", lowered.compile().as_text())
    copied = {math.prod(map(int, shape.split(","))) for shape in copied}
    caches = {leaf.size for leaf in jax.tree.leaves(state.cache)}
    assert copied
    assert not caches.intersection(copied)
