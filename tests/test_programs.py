"""The bound on compiled programs."""

import gc
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass

import jax
import numpy as np
import pytest

import specjax
from specjax import machine, programs
from specjax.programs import Program
from specjax.testing.table import toy_model

BOUND = 8


@pytest.fixture
def bounded(monkeypatch):
    """A small holder of its own, so that other tests keep their programs."""
    monkeypatch.setattr(programs, "_held", OrderedDict())
    monkeypatch.setenv("SPECJAX_PROGRAMS", str(BOUND))


def doubled(program, size):
    return program(np.ones(size, np.float32)).tolist() == [2.0] * size


def executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.usefixtures("bounded")
def test_old_shapes_are_freed_and_the_users_programs_are_not(compilations):
    own, model = jax.jit(lambda x: x + 1), toy_model(0)
    own(1.0)
    counts = []
    for batch in 1, 2, 3:
        specjax.generate_batch(model, [[1]] * batch, max_new_tokens=2, top_logprobs=1)
        counts.append(executables())
    assert counts[0] < counts[1] == counts[2]
    compilations.clear()
    own(2.0)
    specjax.generate_batch(model, [[1]] * 2, max_new_tokens=2, top_logprobs=2)
    assert not compilations


@pytest.mark.usefixtures("bounded")
def test_a_shape_in_steady_use_outlives_any_number_of_others(compilations):
    program = Program(lambda x: x * 2)
    for size in range(2, 2 + 2 * BOUND):
        assert doubled(program, 1)
        assert doubled(program, size)
    assert len(compilations) == 1 + 2 * BOUND
    assert doubled(program, 2)
    assert len(compilations) == 2 + 2 * BOUND


@pytest.mark.usefixtures("bounded")
def test_threads_share_the_holder():
    program, sizes = Program(lambda x: x * 2), [*range(1, BOUND + 3)] * 3
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda size: doubled(program, size), sizes))
    assert len(programs._held) <= BOUND


@pytest.mark.usefixtures("bounded")
def test_half_are_dropped_when_mappings_run_short(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECJAX_PROGRAMS")
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    for name, text in ("self/maps", "a mapping\n" * 50), ("sys/vm/max_map_count", "100\n"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    program = Program(lambda x: x)
    for size in range(40):
        program.jitted(np.ones(size))
    assert len(programs._held) == 40
    (tmp_path / "self/maps").write_text("a mapping\n" * 90)
    program.jitted(np.ones(40))
    assert len(programs._held) == 20


@pytest.mark.usefixtures("bounded")
def test_classes_with_like_fields_never_share_a_program():
    kinds = [jax.tree_util.register_dataclass(make_dataclass("Part", "x")) for _ in range(BOUND)]
    program = Program(lambda part: part.x + kinds.index(type(part)))
    assert len({program.jitted(kind(0)) for kind in kinds}) == BOUND
    assert [program(kind(0)) for kind in kinds[:2]] == [0, 1]


def test_a_compiled_program_is_reused_only_on_the_same_devices_with_the_same_settings():
    program = Program(lambda x: x * 2)

    def compiled(device):
        x = jax.device_put(np.ones(3, np.float32), jax.devices()[device])
        run = program.compile_aside([x], {}).result().run
        assert run(x).devices() == x.devices()
        return run

    first = compiled(0)
    assert compiled(0) is first
    second = compiled(1)
    with jax.default_matmul_precision("highest"):
        assert compiled(1) is not second
    third = compiled(1)
    jax.clear_caches()
    assert compiled(1) is not third


def test_a_bad_bound(monkeypatch):
    monkeypatch.setenv("SPECJAX_PROGRAMS", "0")
    with pytest.raises(specjax.OptionError, match="SPECJAX_PROGRAMS must be from 8"):
        Program(lambda x: x)(1)


def test_top_logprobs_up_to_8_share_a_program(tiny, compilations):
    def tops(count):
        return specjax.generate(tiny("llama"), "Hi", max_new_tokens=3, top_logprobs=count)

    widest = tops(8).top_logprobs
    compilations.clear()
    for count in 1, 3, 7:
        assert tops(count).top_logprobs == [dict([*top.items()][:count]) for top in widest]
    assert not compilations


def test_init_outside_jit_compiles_once(compilations):
    model, options = toy_model(0), specjax.Options(max_new_tokens=4)
    specjax.init(jax.random.key(0), model, "lookup", [[1, 2]], [2], options)
    compilations.clear()
    state = specjax.init(jax.random.key(1), model, "lookup", [[3, 0]], [1], options)
    assert state.tokens.tolist()[0][:2] == [3, 0]
    assert not compilations


def test_a_dropped_model_leaves_neither_weights_nor_a_tokenizer_of_its_own(folders, tiny):
    first, model = tiny("llama"), specjax.load(folders["llama"])
    assert model.tokenizer is first.tokenizer
    specjax.generate(model, "Hi", max_new_tokens=2)
    leaves = [weakref.ref(leaf) for leaf in jax.tree.leaves(model)]
    del model
    gc.collect()
    assert not any(leaf() is not None for leaf in leaves)
