"""The round as a GPU runs it, with no waits on the host, here on a CPU."""

import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, draft, testing, verify
from specjax.generation import calibration, timing
from specjax.models import as_target
from specjax.ops.cudnn import OneRow
from specjax.policies.per_round import PerRoundPolicy
from specjax.testing.table import toy_model
from tests.decode.test_law import Rejection
from tests.support import checkpoints, laws
from tests.support.accelerators import GpuTable, gpu, on_a_gpu
from tests.support.costs import costs
from tests.support.rollout import logits_of, repeated, rollout, with_context
from tests.support.table import counter

BLOCK = verify.verifier("block")
TARGET, DRAFT = (GpuTable(toy_model(seed, vocab_size=6).logits, 128) for seed in (0, 1))


@pytest.fixture(autouse=True)
def stand_in():
    with gpu():
        yield


@pytest.mark.real
@pytest.mark.parametrize("lookup", [[], ["lookup"]])
def test_the_drafter_keeps_its_contract(lookup):
    testing.check_drafter([DRAFT, *lookup], TARGET)


def test_a_draft_that_was_left_far_behind_catches_up():
    model, step = GpuTable(counter().logits, 128), jax.jit(specjax.step)
    state = specjax.init(
        jax.random.key(0), model, model, *repeated([1], 1), Options(), capacity=128
    )
    accepted = []
    for k in [0] * 20 + [4] * 5:
        state, info = step(model, model, BLOCK, Options(num_draft=k), state)
        accepted.append(int(info.counts.accepted[0]))
    assert accepted[20:] == [0, 0, 4, 4, 4]


def sure(stride=1):
    return GpuTable(4 * counter(stride=stride).logits, 512)


@pytest.fixture
def drafted(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(drafter, step, extra, prompt=(0,)):
        monkeypatch.setattr(calibration, "measure", lambda *_: costs(step, extra, k=15))
        pieces = list(specjax.stream(sure(), list(prompt), draft=drafter, max_new_tokens=400))
        assert pieces[-1].completion.tokens == [(prompt[-1] + i) % 32 for i in range(1, 401)]
        return [piece.drafted for piece in pieces]

    return run


@pytest.mark.real
def test_auto_widens_for_a_good_draft(drafted):
    assert set(drafted(sure(), 0.1, 0.005)[5:-1]) == {15}


@pytest.mark.real
def test_auto_drops_a_useless_draft_and_tries_it_now_and_then(drafted):
    counts = drafted(sure(3), 0.2, 0.005)
    assert sum(counts) * 0.205 < 0.04 * len(counts)
    assert any(counts[200:])


@pytest.mark.real
def test_auto_never_runs_a_draft_that_costs_more_than_it_saves(drafted):
    assert not any(drafted(sure(), 1.1, 0.005))


@pytest.mark.real
def test_auto_takes_up_lookup_once_it_has_matches(drafted):
    assert set(drafted("lookup", 0.001, 0.005)[-5:-1]) == {15}


def fit(verifier):
    target, prompt, rows = GpuTable(1.5 * toy_model(0, vocab_size=3).logits), [0, 1, 2], 20_000
    drafter = draft.drafter(GpuTable(target.logits + toy_model(1, vocab_size=3).logits), target)
    options = Options(temperature=1.0, max_new_tokens=6, num_draft=3).for_rows(rows)

    policy = PerRoundPolicy.start(costs(0.1, 0.1, k=3))
    parts = target, drafter, verifier, options, *repeated(prompt, rows)
    state = rollout(jax.random.key(0), *parts, len(prompt) + 6, policy=policy)
    law = laws.joint_law(target, prompt, 6, temperature=1.0)
    return laws.p_value(state.tokens[:, len(prompt) :], law)


@pytest.mark.real
@pytest.mark.usefixtures("optimized")
def test_auto_stays_exact():
    assert fit(Rejection()) > laws.LEVEL > fit(Rejection(slightly_lenient=True))


@pytest.mark.real
def test_calibration_times_a_long_context():
    target = GpuTable(TARGET.logits, 2**15)
    found = timing.measure(
        as_target(target), draft.drafter(GpuTable(DRAFT.logits, 2**15), target), 8, 3
    )
    assert found.contexts.tolist() == [64, 4096]


@pytest.mark.parametrize(("name", "attention"), [("gemma", None), ("llama", "cudnn")])
def test_a_model_keeps_its_contract(tiny, name, attention):
    model = on_a_gpu(tiny(name, "jax"), attention)
    testing.check_model(model)
    np.testing.assert_allclose(
        logits_of(model, range(30)), logits_of(tiny(name, "jax"), range(30)), atol=1e-4
    )


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "attention"), [("near", None), ("head", "cudnn"), ("dspark", None)]
)
def test_greedy_text_is_a_cpus_as_a_conversation_outgrows_its_cache(tiny, name, attention):
    target, cache = with_context(tiny("llama", "jax"), 1024), specjax.PromptCache()
    small = with_context(tiny(name, "jax"), 1024)
    models = {"draft": on_a_gpu(small, attention), "num_draft": 2, "cache": cache}
    moved = on_a_gpu(target, attention)
    for size, known in (400, 0), (500, 400):
        prompt = [i % 200 for i in range(size)]
        out = specjax.generate(moved, prompt, max_new_tokens=30, **models)
        assert out.tokens == specjax.generate(target, prompt, max_new_tokens=30).tokens
        assert out.stats.cached_tokens >= known


@pytest.mark.parametrize("attention", [pytest.param(None, marks=pytest.mark.real), "cudnn"])
def test_a_nan_is_an_error_in_a_prompt_and_harmless_in_a_rejected_draft(tmp_path, attention):
    folder = checkpoints.write_llama(tmp_path, tie_word_embeddings=False)
    checkpoints.edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][9].fill(np.nan))
    target = on_a_gpu(specjax.load(folder, backend="jax", dtype="bfloat16"), attention)
    always_nine = GpuTable(jnp.broadcast_to(9.0 * (np.arange(10) == 9), (10,) * 3))
    options = {"max_new_tokens": 8, "num_draft": 2, "draft": always_nine}
    out = specjax.generate(target, [1, 2, 3], **options)
    assert (len(out.tokens), out.stats.accepted) == (8, 0)
    assert out.stats.drafted
    with pytest.raises(specjax.NumericalError):
        specjax.generate(target, [1, 9, 3], **options)


def test_a_model_with_cudnn_can_be_differentiated(tiny):
    def gradient(model):
        return jax.grad(lambda model: jnp.tanh(logits_of(model, range(7))).sum())(model).weights

    model = tiny("llama", "jax")
    found, expected = gradient(on_a_gpu(model, "cudnn")), gradient(model)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-2), found, expected)


@pytest.mark.real
def test_it_can_be_mapped_and_exported(tiny, monkeypatch):
    model, texts = (
        on_a_gpu(tiny("llama", "jax", dtype="bfloat16"), "cudnn"),
        jnp.arange(8).reshape(2, 4),
    )
    expected = [logits_of(model, text) for text in texts]
    real = jax.nn.dot_product_attention

    def only_xla(*arrays, implementation, **options):
        right = real(*arrays, implementation="xla", **options)
        return right if implementation == "xla" else right * np.nan

    monkeypatch.setattr(jax.nn, "dot_product_attention", only_xla)
    monkeypatch.setattr(
        "specjax.ops.flash_decoding.attend", lambda _, queries, *rest: queries * np.nan
    )
    jax.clear_caches()
    mapped = jax.vmap(lambda text: logits_of(model, text))(texts)
    np.testing.assert_allclose(mapped, expected, atol=0.2)
    exported = jax.export.export(jax.jit(logits_of))(model, texts[0])
    np.testing.assert_allclose(exported.call(model, texts[0]), expected[0], atol=0.2)
    assert np.isnan(logits_of(model, texts[0])).all(), "otherwise the kernel runs"
    jax.clear_caches()


@pytest.mark.real
def test_prompts_read_in_place_give_the_same_text(tiny, monkeypatch):
    target, small = (on_a_gpu(tiny(n, "jax", dtype="bfloat16"), "cudnn") for n in ("gemma", "near"))
    prompts = [list(range(size)) for size in (40, 1, 9, 2, 30)]
    options = {"draft": small, "num_draft": 2, "max_new_tokens": 12, "batch_size": 2}
    expected = specjax.generate_batch(target, prompts, **options)
    monkeypatch.setattr(sys.modules["specjax.ops.cudnn"], "_LONG", 1)
    jax.clear_caches()
    with mock.patch.object(OneRow, "attend", autospec=True, side_effect=OneRow.attend) as attend:
        found = specjax.generate_batch(target, prompts, **options)
    jax.clear_caches()
    assert attend.called
    for one, other in zip(found, expected, strict=True):
        assert (one.tokens, one.stats.accepted) == (other.tokens, other.stats.accepted)
