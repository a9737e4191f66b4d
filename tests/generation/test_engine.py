"""No test waits for a time: `Gate` holds the engine's thread between its steps."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import specjax
from specjax.generation.batch import DeviceBatch
from specjax.generation.scheduler import Scheduler
from specjax.testing.table import Table, toy_model
from tests.support.table import counter

TARGET, DRAFT = toy_model(0), toy_model(1)
TOY = {"draft": DRAFT, "num_draft": 4}


@pytest.fixture
def engine():
    with specjax.Engine(TARGET, batch_size=3, **TOY) as engine:
        yield engine


@pytest.fixture
def pair(tiny):
    return tiny("llama"), {"draft": tiny("near"), "num_draft": 4}


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def test_threads_get_what_each_request_would_get_alone(engine):
    def options(i):
        return {"seed": i, "temperature": i % 3 / 2, "max_new_tokens": 1 + 7 * i % 40}

    with ThreadPoolExecutor(8) as pool:
        outs = pool.map(lambda i: engine.submit([i % 4], **options(i)).result(), range(24))
    for i, out in enumerate(outs):
        alone = specjax.generate(TARGET, [i % 4], **TOY, **options(i))
        assert (out.tokens, out.logprobs) == (alone.tokens, alone.logprobs)


def test_an_engines_seed_repeats_a_run_but_not_a_sample():
    def run():
        with specjax.Engine(TARGET, batch_size=3, seed=0, temperature=1.0, **TOY) as engine:
            return [tuple(engine.submit([0], max_new_tokens=30).result().tokens) for _ in range(3)]

    first = run()
    assert len(set(first)) == 3
    assert run() == first


def test_asyncio_streams_and_awaits(engine):
    async def both():
        request = engine.submit([0], max_new_tokens=30)
        streamed = [token async for piece in request for token in piece.tokens]
        return streamed, await request

    streamed, out = asyncio.run(both())
    assert streamed == out.tokens == specjax.generate(TARGET, [0], max_new_tokens=30, **TOY).tokens


def test_cancelling_a_task_cancels_its_request(gate, engine):
    async def abandon(request):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)

    asyncio.run(abandon(request := engine.submit([0])))
    with pytest.raises(specjax.CancelledError):
        request.result()
    gate.open()


def test_a_cancelled_request_gives_its_row_to_the_next(gate):
    with specjax.Engine(TARGET, batch_size=1, **TOY) as engine:
        first, second = (engine.submit([0], max_new_tokens=n) for n in (100, 30))
        gate.step()
        with pytest.raises(TimeoutError):
            first.result(timeout=0)
        assert first.cancel()
        gate.open()
    assert 0 < sum(len(piece.tokens) for piece in first) < 100
    assert second.result().tokens == specjax.generate(TARGET, [0], max_new_tokens=30, **TOY).tokens
    assert not second.cancel()


def test_the_queue_has_a_limit(gate):
    with specjax.Engine(TARGET, batch_size=1, max_waiting=2, **TOY) as engine:
        taken = engine.submit_group([0], 2)
        with pytest.raises(specjax.BusyError, match="max_waiting=2"):
            engine.submit_group([0], 2)
        assert engine.pending == 2
        taken[1].cancel()
        taken += engine.submit_group([0], 2)
        gate.open()
    assert [request.done for request in taken] == [True] * 4


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([9], {}, "the id 9"),
        ([0], {"temperature": -1}, "temperature"),
        ([0], {"draft": None}, "shared by all requests"),
        ([0], {"cache": specjax.PromptCache()}, "leave out cache"),
    ],
)
def test_a_bad_request_is_refused_at_once(engine, prompt, options, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        engine.submit(prompt, **options)


def test_a_closed_engine_takes_no_request_and_leaves_no_thread(engine):
    engine.close()
    with pytest.raises(specjax.OptionError, match="closed"):
        engine.submit([0])
    assert "specjax engine" not in [thread.name for thread in threading.enumerate()]


def test_a_request_with_nan_logits_fails_alone():
    broken = Table(counter().logits.at[:, 20].set(np.nan))
    with specjax.Engine(broken, batch_size=3, max_new_tokens=8) as engine:
        bad, good = engine.submit([17]), engine.submit([0])
    with pytest.raises(specjax.NumericalError):
        bad.result()
    assert good.result().tokens == list(range(1, 9))


def test_the_engine_outlives_a_fault_of_the_whole_batch(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.submit([0]).result()
    assert len(engine.submit([0], max_new_tokens=5).result().tokens) == 5


def test_an_update_divides_the_requests_and_compiles_nothing(gate, compilations):
    with specjax.Engine(counter(stride=1), batch_size=3, max_new_tokens=8) as engine:
        before = engine.submit_group([0] * 20, 5)
        gate.step()
        compilations.clear()
        assert engine.update(counter(stride=2)) == 1
        compiled_to_build = len(compilations)
        after = engine.submit([0] * 20)
        gate.open()
    assert {(x.version, tuple(x.result().tokens)) for x in before} == {(0, tuple(range(1, 9)))}
    assert (after.version, after.result().tokens) == (1, list(range(2, 18, 2)))
    assert after.result().stats.cached_tokens == 0
    assert len(compilations) == compiled_to_build


def test_a_bad_update_leaves_the_old_models(engine):
    with pytest.raises(specjax.SpecjaxError):
        engine.update(draft="no such drafter")
    assert engine.submit([0], max_new_tokens=9).result().stats.drafted


def test_others_write_while_a_long_prompt_is_read(gate, pair):
    (target, options), long = pair, ids(400)
    with specjax.Engine(target, batch_size=4, stop_tokens=[], **options) as engine:
        short = engine.submit("Hi", max_new_tokens=100)
        gate.step()
        _, slow = engine.submit_group(long, 2, max_new_tokens=20)
        late = engine.submit("Hello", max_new_tokens=20)
        gate.step(3)
        assert (len(short._pieces), len(slow._pieces), bool(late._pieces)) == (4, 0, True)
        gate.open()
    for prompt, request in ("Hi", short), (long, slow):
        budget = {"max_new_tokens": len(request.result().tokens), "stop_tokens": []}
        assert (
            request.result().tokens == specjax.generate(target, prompt, **budget, **options).tokens
        )


def test_shapes_grow_under_a_running_request(gate, pair):
    target, options = pair
    asked = [{"max_new_tokens": 60}, {"regex": "[a-f]{9}", "top_logprobs": 2}, {"regex": "x|y"}]
    with specjax.Engine(target, batch_size=3, **options) as engine:
        first = engine.submit("Hi", **asked[0])
        gate.step(2)
        requests = [first, *(engine.submit("Hi", **own) for own in asked[1:])]
        gate.open()
    assert first.result().tokens == specjax.generate(target, "Hi", **asked[0], **options).tokens
    assert first.result().top_logprobs == []
    out = requests[1].result()
    assert (len(out.text), set(out.text) <= set("abcdef")) == (9, True)
    assert [top for piece in requests[1] for top in piece.top_logprobs] == out.top_logprobs
    assert {len(top) for top in out.top_logprobs} == {2}
    assert requests[2].result().text in "xy"


def test_a_grammar_that_is_too_large_fails_alone(pair, monkeypatch):
    def too_large(*_):
        raise specjax.OptionError("The grammar is too large.")

    monkeypatch.setattr("specjax.generation.constraints.compile_pattern", too_large)
    with specjax.Engine(pair[0], batch_size=3, max_new_tokens=5, **pair[1]) as engine:
        bad, good = engine.submit("Hi", regex="a+"), engine.submit("Hi")
    with pytest.raises(specjax.OptionError, match="too large"):
        bad.result()
    assert len(good.result().tokens) == 5


@pytest.mark.real
def test_a_longer_request_grows_the_caches_of_running_rows(gate, tmp_path, monkeypatch):
    from tests.support.checkpoints import write_llama

    folder = write_llama(tmp_path, max_position_embeddings=2048)
    target, capacities = specjax.load(folder, backend="jax"), set()
    advance = DeviceBatch.advance
    monkeypatch.setattr(
        DeviceBatch, "advance", lambda self, *x: capacities.add(self.capacity) or advance(self, *x)
    )
    options = {"draft": "lookup", "max_new_tokens": 60, "stop_tokens": []}
    with specjax.Engine(target, batch_size=2, **options) as engine:
        requests = [engine.submit(ids(9))]
        gate.step(2)
        requests.append(engine.submit(ids(700)))
        gate.open()
    assert capacities == {512, 1024}
    for request, length in zip(requests, (9, 700), strict=True):
        assert request.result().tokens == specjax.generate(target, ids(length), **options).tokens
