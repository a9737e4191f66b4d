"""Whole completions whose rounds check trees."""

import contextlib
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, draft, verify
from specjax.pytrees import register_distinct
from specjax.sampling import Keys
from specjax.testing.table import Table, toy_model
from specjax.verify.coupled import Coupled
from tests.support import checkpoints, laws
from tests.support.accelerators import GpuTable, gpu, on_a_gpu
from tests.support.drafters import PeeksAtItsDraw
from tests.support.rollout import repeated, rollout, with_context
from tests.support.table import Recurrent, counter

KEY, BLOCK, real = jax.random.key(0), verify.verifier("block"), pytest.mark.real
PROMPT, TREE = list(b"Once upon a time"), {"tree": 9, "num_draft": 4}
LONG = {"max_new_tokens": 60, "stop_tokens": []}


def test_greedy_output_is_plain_to_the_bit_on_the_kernels_and_takes_fewer_rounds(tiny):
    target, small = tiny("llama"), tiny("near")
    plain = specjax.generate(target, PROMPT, **LONG)
    chain = specjax.generate(target, PROMPT, draft=small, num_draft=4, **LONG)
    out = specjax.generate(target, PROMPT, draft=small, **TREE, **LONG)
    assert out.tokens == plain.tokens
    np.testing.assert_allclose(out.logprobs, plain.logprobs, 0, 1e-4 * (target.backend == "jax"))
    assert out.stats.rounds < chain.stats.rounds
    assert out.stats.accepted + out.stats.rounds == 60
    assert out.stats.accepted < out.stats.judged < out.stats.drafted <= 9 * out.stats.rounds


@real
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_so_it_is_with_each_instruction_set_as_a_window_wraps_its_ring(tiny, tmp_path, isa, dtype):
    """Without its cap on the logits, which XLA may fuse with their sum and so round otherwise."""
    folder = checkpoints.write_gemma(tmp_path, final_logit_softcapping=None)
    target = with_context(specjax.load(folder, backend=isa, dtype=dtype), 2048)
    prompt = np.random.default_rng(0).integers(256, size=740)
    plain = specjax.generate(target, prompt, **LONG)
    out = specjax.generate(target, prompt, draft=blurred(tiny("gemma", "jax")), **TREE, **LONG)
    assert (out.tokens, out.logprobs) == (plain.tokens, plain.logprobs)
    assert out.stats.accepted > 20


def blurred(model):
    noise = np.random.default_rng(0)
    model = jax.tree.map(lambda x: x * noise.normal(1, 0.1, x.shape).astype(x.dtype), model)
    return with_context(model, 2048)


@real
@pytest.mark.parametrize(
    ("name", "where"),
    [("gemma", "cpu"), ("gemma", None), ("gemma", "cudnn"), ("gemma4", "cpu"), ("gpt2", "cpu")],
)
def test_each_format_of_cache_keeps_the_path(tiny, name, where):
    """The first row's trees cross the end of a GPU's first piece, and the second's wrap a ring."""
    target, sizes = with_context(tiny(name, "jax"), 512 if name == "gpt2" else 2048), (490, 740, 1)
    random, small = np.random.default_rng(0), blurred(target)
    prompts = [random.integers(256, size=min(n, target.context_length - 30)) for n in sizes]
    plain = specjax.generate_batch(target, prompts, **LONG)
    small = with_context(small, target.context_length)
    with contextlib.nullcontext() if where == "cpu" else gpu():
        if where != "cpu":
            target, small = on_a_gpu(target, where), on_a_gpu(small, where)
        outs = specjax.generate_batch(target, prompts, draft=small, **TREE, **LONG)
    assert [out.tokens for out in outs] == [out.tokens for out in plain]
    assert all(out.stats.accepted > 5 for out in outs)


@real
@pytest.mark.parametrize(
    ("name", "mesh"),
    [("head", None), ("dflash", None), ("near hybrid", None)]
    + [(name, "data=2,model=2") for name in ("near", "head", "dspark")],
)
def test_any_drafter_gives_the_plain_text_with_lookup_and_on_a_mesh(tiny, name, mesh):
    target, prompts = tiny("llama", "jax", mesh=mesh), [PROMPT, [7] * 9]
    drafts = [tiny(name, "jax"), "lookup"]
    outs = specjax.generate_batch(target, prompts, draft=drafts, **TREE, **LONG)
    plain = specjax.generate_batch(tiny("llama", "jax"), prompts, **LONG)
    assert [out.tokens for out in outs] == [out.tokens for out in plain]
    assert all(out.stats.drafted > out.stats.rounds for out in outs)


@real
@pytest.mark.parametrize("attention", [None, "cudnn"])
def test_a_nan_in_one_branch_spoils_no_other(tmp_path, attention):
    folder = checkpoints.write_llama(tmp_path, tie_word_embeddings=False)
    checkpoints.edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][9].fill(np.nan))
    with gpu():
        target = on_a_gpu(specjax.load(folder, backend="jax"), attention)
        plain = specjax.generate(target, [1, 2, 3], max_new_tokens=8).tokens
        logits = jnp.full(259, -9.0).at[9].set(1).at[jnp.array(plain[:2])].set(0)
        nine_first = GpuTable(jnp.broadcast_to(logits, (259,) * 3))
        options = {"tree": 12, "num_draft": 2, "max_new_tokens": 8}
        out = specjax.generate(target, [1, 2, 3], draft=nine_first, **options)
    assert out.tokens == plain
    assert out.stats.accepted >= 2


class Unbranching(Table):
    read_tree = property()  # which `hasattr` does not find


@pytest.mark.parametrize("kind", [Table, register_distinct(Unbranching)])
def test_a_draft_model_holds_only_the_path_that_was_kept(kind):
    options = Options(temperature=1.0, tree=4, num_draft=3, max_new_tokens=30)
    given = TARGET, draft.drafter(kind(DRAFT.logits), TARGET), BLOCK, options
    state = rollout(KEY, *given, *repeated(START, 20), 50)
    read = np.arange(50) < np.asarray(state.draft.filled)[:, None]
    assert (state.draft.filled >= state.lengths - 5).all()
    for cache in state.cache, state.draft.cache:
        assert (cache == state.tokens)[read & (np.arange(50) < 36)].all()


TARGET = Table(1.5 * toy_model(0, vocab_size=3).logits)
DRAFT = Table(TARGET.logits + toy_model(1, vocab_size=3).logits)
START, ROWS = [0, 1, 2, 2, 1, 0, 1], 8_000


def sampled(drafter, verifier=BLOCK, rows=ROWS, constraint=None, **settings):
    options = Options(**{"tree": 4, "num_draft": 3, "max_new_tokens": 6} | settings)
    parts = TARGET, draft.drafter(drafter, TARGET), verifier, options.checked()
    return rollout(KEY, *parts, *repeated(START, rows), 24, constraint=constraint)


def fit(drafter, verifier=BLOCK, **settings):
    tokens = sampled(drafter, verifier, **settings).tokens[:, len(START) : len(START) + 6]
    return laws.p_value(tokens, laws.joint_law(TARGET, START, 6, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.0, "frequency_penalty": 0.6},
        {"temperature": 1.0, "repetition_penalty": 1.6, "frequency_penalty": 0.4},
        {"temperature": 1.5, "top_p": 0.8, "min_p": 0.4},
    ],
)
def test_the_joint_law_is_the_targets(settings):
    assert fit([DRAFT, draft.Lookup(2)], **settings) > laws.LEVEL


@real
@pytest.mark.parametrize(
    "drafter", [PeeksAtItsDraw(DRAFT, True), Table(DRAFT.logits.at[:, 0, 1].set(jnp.nan))]
)
def test_no_fault_of_a_drafter_changes_it(drafter):
    assert fit(drafter, temperature=1.0) > laws.LEVEL


@register_distinct
@dataclass(frozen=True)
class FreshNoise(Coupled):
    """With `by_round`, a position's noise changes from round to round, though the tree sees it."""

    by_round: bool

    def waits(self, keys, slot, vocab):
        own = jax.random.fold_in(keys.row, jnp.where(self.by_round, keys.length, 0))
        return super().waits(Keys(own, keys.length), slot, vocab)


@real
def test_a_tree_may_see_only_noise_that_belongs_to_a_position():
    def first_two(verifier):
        settings = {"temperature": 1.0, "tree": 3, "num_draft": 2, "max_new_tokens": 4}
        tokens = sampled(toy_model(5, vocab_size=3), verifier, 30_000, **settings).tokens
        law = laws.joint_law(TARGET, START, 2, temperature=1.0)
        return laws.p_value(tokens[:, len(START) : len(START) + 2], law)

    assert first_two(FreshNoise(False)) > laws.LEVEL > first_two(FreshNoise(True))


@real
def test_coupled_gives_the_plain_sample_in_fewer_rounds_than_a_tree_that_is_blind_to_the_noise():
    coupled = verify.verifier("coupled")
    plain, seeing, blind = (
        sampled(*given, rows=500, temperature=1.0)
        for given in [(None, coupled), (DRAFT, coupled), (DRAFT, BLOCK)]
    )
    assert (seeing.tokens == plain.tokens).all()
    assert seeing.counts.rounds.mean() < 0.95 * blind.counts.rounds.mean()


@register_distinct
@dataclass(frozen=True)
class OneThenTwo(specjax.Constraint):
    """2 must follow 1, and may follow nothing else."""

    def start(self):
        return jnp.int32(0)

    def mask(self, last):
        return (jnp.arange(3) == 2) == (last == 1)

    def advance(self, last, token):
        return token

    def forced(self, last):
        return jnp.where(last == 1, 2, -1)


@pytest.mark.parametrize("drafter", [DRAFT, pytest.param("lookup", marks=real)])
def test_a_constraint_a_ban_and_a_minimum_length_follow_each_path(drafter):
    options = {"temperature": 1.0, "stop_tokens": [0], "min_new_tokens": 3, "max_new_tokens": 9}
    given = verify.verifier("coupled"), 200, OneThenTwo()
    plain, found = (sampled(each, *given, **options) for each in (None, drafter))
    assert len(np.unique(plain.lengths)) > 2
    for name in "tokens", "lengths", "status", "logprobs", "sampling_logprobs":
        np.testing.assert_allclose(getattr(found, name), getattr(plain, name), atol=1e-6)
    assert found.counts.accepted.min() > 0


def test_budgets_ends_and_the_context_cut_a_path_where_they_cut_plain_decoding():
    model = counter(context_length=20)
    cases = [(n, []) for n in range(1, 11)] + [(30, [end]) for end in range(1, 11)] + [(30, [])]
    budgets, stops = map(specjax.PerPrompt, zip(*cases, strict=True))
    options = {"max_new_tokens": budgets, "stop_tokens": stops, "top_logprobs": 2}
    outs = specjax.generate_batch(model, [[0]] * 21, draft=model, **TREE, **options)
    for out, length in zip(outs, [*range(1, 11), *range(1, 11), 19], strict=True):
        assert out.tokens == list(range(1, length + 1))
        assert [next(iter(top)) for top in out.top_logprobs] == out.tokens
        assert out.stats.rounds == -(-length // 5)
    assert [out.finish_reason for out in outs] == ["length"] * 10 + ["stop"] * 10 + ["length"]


@real
def test_a_conversation_and_an_engine_go_on_from_the_kept_path(tiny):
    target, cache, prompt = tiny("llama"), specjax.PromptCache(), PROMPT
    options = {"draft": tiny("near"), **TREE, **LONG}
    with specjax.Engine(target, batch_size=2, **options) as engine:
        for _ in range(2):
            plain = specjax.generate(target, prompt, **LONG).tokens
            outs = (
                specjax.generate(target, prompt, cache=cache, **options),
                engine.submit(prompt).result(),
            )
            assert [out.tokens for out in outs] == [plain] * 2
            prompt = [*prompt, *plain, 5]
        with pytest.raises(specjax.OptionError, match="tree is shared"):
            engine.submit(prompt, tree=3)
    assert all(out.stats.cached_tokens > 60 for out in outs)


def test_what_cannot_take_a_tree_says_why(tiny):
    paged = replace(tiny("llama", "jax"), attention="pallas")
    for target, options, reason in [
        (tiny("hybrid"), {}, "recurrent layers"),
        (paged, {}, 'attention="xla"'),
        (Recurrent(jnp.eye(4)), {}, "no read_tree and no move"),
        (TARGET, {"verifier": "top-k:2"}, "no lossy verifier"),
        (TARGET, {"num_draft": specjax.policies.DraftPolicy()}, "no tree_shapes"),
        (TARGET, {"tree": specjax.PerPrompt([3])}, "shared by a batch"),
        *[(TARGET, {"tree": size}, "from 0 to 255") for size in (-1, 256, 2.5, True, "15")],
    ]:
        with pytest.raises(specjax.OptionError, match=reason):
            specjax.generate(target, [0], draft="lookup", **{"tree": 3} | options)
    with pytest.raises(specjax.OptionError, match="recurrent layers"):
        specjax.init(KEY, tiny("hybrid"), "lookup", [[0]], [1], Options(tree=3))
