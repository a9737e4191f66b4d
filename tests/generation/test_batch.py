import numpy as np
import pytest

import specjax
from specjax import PerPrompt
from specjax.generation.api import checked_job
from specjax.testing.table import toy_model
from tests.support.table import counter

TARGET, DRAFT = toy_model(0), toy_model(1)
SAMPLED = {"draft": DRAFT, "num_draft": 4, "temperature": 1.0, "max_new_tokens": 30}


@pytest.mark.parametrize(
    ("backend_name", "k"), [(None, 10), pytest.param("jax", 4, marks=pytest.mark.real)]
)
def test_ragged_rows_are_what_they_are_alone(tiny, backend_name, k):
    target = tiny("llama", backend_name)
    options = {"draft": tiny("near", backend_name), "num_draft": k, "max_new_tokens": 40}
    prompts = [np.random.default_rng(n).integers(256, size=n) for n in (1, 7, 30, 200, 3)]
    batch = specjax.generate_batch(target, prompts, batch_size=3, **options)
    for prompt, out in zip(prompts, batch, strict=True):
        alone = specjax.generate(target, prompt, **options)
        assert out.tokens == alone.tokens
        for name in "rounds", "drafted", "accepted":
            assert getattr(out.stats, name) == getattr(alone.stats, name)


def test_greedy_sampled_and_finished_rows_together():
    rows = {
        "temperature": [0, 1.0, 0.5, 0, 2.0],
        "top_k": [None, 2, None, 3, None],
        "top_p": [None, None, 0.7, None, 0.9],
        "max_new_tokens": [20, 1, 25, 2, 30],
        "stop_tokens": [None, [], [3], None, []],
        "seed": [1, 2, 3, 4, 2**70],
    }
    each = {name: PerPrompt(values) for name, values in rows.items()}
    batch = specjax.generate_batch(
        TARGET, [[1, 2]] * 5, draft=DRAFT, num_draft=4, batch_size=3, **each
    )
    for i, out in enumerate(batch):
        own = {name: values[i] for name, values in rows.items()}
        assert (
            out.tokens == specjax.generate(TARGET, [1, 2], draft=DRAFT, num_draft=4, **own).tokens
        )


def test_a_seed_gives_one_text_alone_streamed_or_in_any_batch():
    alone = specjax.generate(TARGET, [1], seed=5, **SAMPLED).tokens
    pieces = specjax.stream(TARGET, [1], seed=5, **SAMPLED)
    assert [token for piece in pieces for token in piece.tokens] == alone
    batches = [
        [
            o.tokens
            for o in specjax.generate_batch(TARGET, [[1]] * 4, seed=5, batch_size=n, **SAMPLED)
        ]
        for n in (1, 3)
    ]
    assert batches[0] == batches[1]
    assert batches[0][0] == alone
    assert len(set(map(tuple, batches[0]))) == 4


def test_calls_without_a_seed_differ():
    assert len({tuple(specjax.generate(TARGET, [1], **SAMPLED).tokens) for _ in range(3)}) > 1


def test_a_finished_row_is_refilled_while_another_runs():
    job = checked_job(counter(), [[0]] * 4, 2, {"max_new_tokens": PerPrompt([12, 2, 2, 2])})
    assert [index for index, piece in job.run(rounds=16) if piece.completion] == [1, 2, 3, 0]


def test_no_prompts():
    assert specjax.generate_batch(TARGET, []) == []
