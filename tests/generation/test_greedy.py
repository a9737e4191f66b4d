import jax
import numpy as np
import pytest

import specjax
from specjax.generation import calibration
from tests.support.costs import costs
from tests.support.rollout import logits_of

PROMPT = list(b"Once upon a time")
OPTIONS = {"max_new_tokens": 60, "stop_tokens": []}


@pytest.mark.parametrize(
    ("name", "least", "most"), [("llama", 1, 1), ("near", 0.3, 0.95), ("far", 0, 0.3)]
)
def test_perfect_fair_and_poor_drafts_give_the_plain_text(tiny, backend, name, least, most):
    target = tiny("llama", backend)
    out = specjax.generate(target, PROMPT, draft=tiny(name, backend), num_draft=4, **OPTIONS)
    assert out.tokens == specjax.generate(target, PROMPT, **OPTIONS).tokens
    assert least <= out.stats.alpha <= most


@pytest.mark.parametrize("options", [{"num_draft": 0}, {"num_draft": 4, "temperature": 1e-6}])
def test_other_settings_give_it_too(tiny, options):
    out = specjax.generate(tiny("llama"), PROMPT, draft=tiny("near"), **OPTIONS, **options)
    assert out.tokens == specjax.generate(tiny("llama"), PROMPT, **OPTIONS).tokens


@pytest.mark.usefixtures("all_widths")
def test_auto_gives_it_at_each_width(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "measure", lambda *_: costs(0.1, 0.05))
    pieces = [
        piece
        for name in ("llama", "far")
        for piece in specjax.stream(tiny("llama"), PROMPT, draft=tiny(name), **OPTIONS)
    ]
    plain = specjax.generate(tiny("llama"), PROMPT, **OPTIONS).tokens
    assert [token for piece in pieces for token in piece.tokens] == 2 * plain
    assert {(piece.drafted > 0) + (piece.drafted > 3) for piece in pieces} == {0, 1, 2}


@pytest.mark.parametrize("length", [1, 2, 128, 129, 130, 300])
def test_prompts_of_any_number_of_chunks(tiny, backend, length):
    model, prompt = tiny("llama", backend), np.random.default_rng(0).integers(256, size=length)
    out = specjax.generate(
        model, prompt, draft=model, num_draft=4, max_new_tokens=10, stop_tokens=[]
    )
    logits = logits_of(model, np.pad([*prompt, *out.tokens], (0, 300 - length)))
    assert out.tokens == logits[length - 1 : length + 9].argmax(-1).tolist()
    assert out.stats.rounds == 2


def test_the_target_as_its_own_draft_keeps_all_when_sampling(tiny):
    model = tiny("llama")
    options = {"num_draft": 4, "temperature": 1, "top_p": 0.9, "seed": 0}
    out = specjax.generate(model, PROMPT, draft=model, **options, **OPTIONS)
    assert (out.stats.acceptance_rate, out.stats.tokens_per_round) == (1, 5)


def test_logprobs_are_those_of_teacher_forcing(tiny, backend):
    target, draft = tiny("llama", backend), tiny("near", backend)
    out = specjax.generate(
        target, PROMPT, draft=draft, num_draft=4, temperature=0.7, seed=0, **OPTIONS
    )
    logits = logits_of(target, PROMPT + out.tokens)[len(PROMPT) - 1 : -1]
    for found, temperature in (out.logprobs, 1), (out.sampling_logprobs, 0.7):
        expected = jax.nn.log_softmax(logits / temperature)[np.arange(60), np.array(out.tokens)]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_top_logprobs_are_those_of_teacher_forcing(tiny):
    target = tiny("llama")
    out = specjax.generate(target, PROMPT, draft="lookup", num_draft=2, top_logprobs=3, **OPTIONS)
    assert out.stats.drafted
    expected = jax.nn.log_softmax(logits_of(target, PROMPT + out.tokens)[len(PROMPT) - 1 : -1])
    values, ids = jax.lax.top_k(expected, 3)
    assert [list(top) for top in out.top_logprobs] == ids.tolist()
    np.testing.assert_allclose([list(top.values()) for top in out.top_logprobs], values, atol=1e-4)
