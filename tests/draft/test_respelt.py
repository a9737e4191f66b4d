"""A draft model whose tokenizer is not the target's."""

import json
from dataclasses import field, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Options, draft, testing, verify
from specjax.draft.model import ModelDrafter
from specjax.draft.pairing import respelling_for
from specjax.models.respelt import Respelt
from specjax.pytrees import pytree
from specjax.testing.table import Table, toy_model
from specjax.text.loading import read_tokenizer
from specjax.text.respelling import LONGEST, NONE, Respelling, respelling
from tests.support import checkpoints, laws
from tests.support.accelerators import gpu, on_a_gpu
from tests.support.rollout import logits_of, repeated, rollout
from tests.support.training import train

real = pytest.mark.real
WORDS = {"th": 1, "the": 2, "Ġthe": 3, "in": 4, "Ġin": 5, "ä\xb8": 6}
"""The target spells these with ids that are control bytes to the draft. The last is two thirds of
a Chinese character."""
MERGES = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["i", "n"], ["Ġ", "in"], ["ä", "\xb8"]]
TEXT = "the cat in the hat, " * 3


def with_words(folder):
    path = folder / "tokenizer.json"
    definition = json.loads(path.read_text())
    model = definition["model"]
    model["vocab"] = {t: i for t, i in model["vocab"].items() if i not in WORDS.values()} | WORDS
    model["merges"] = MERGES
    path.write_text(json.dumps(definition))
    return folder


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """It has the weights of "llama", which drafts for it a byte at a time."""
    return with_words(checkpoints.write_llama(tmp_path_factory.mktemp("wordy")))


@pytest.fixture(scope="module")
def target(wordy):
    return specjax.load(wordy)


def spelling(table, token):
    return [piece for piece in table.pieces[token].tolist() if piece != NONE]


def test_tokens_of_the_same_bytes_are_twins_and_the_rest_are_spelt(wordy, tmp_path):
    other = checkpoints.write_tokenizer(tmp_path, shift=1, added=("<s>", "</s>"))
    table = respelling(read_tokenizer(wordy), read_tokenizer(other), 260)
    assert table.twins[[ord("a"), 256, 257]].tolist() == [ord("a") + 1, 257, 256]
    assert np.flatnonzero(table.twins == NONE).tolist() == [*WORDS.values(), 258, 259]
    assert spelling(table, 3) == [byte + 1 for byte in b" the"]
    assert spelling(table, 6) == [byte + 1 for byte in "中".encode()[:2]]
    assert (table.pieces[:, -1] != NONE).all()


@pytest.mark.parametrize("start", [NONE, pytest.param(257, marks=real)])
def test_the_draft_reads_the_text_as_it_would_spell_it(target, tiny, start):
    """The prompt takes several passes, and the round after it rolls back into the prompt."""
    small, tokens = tiny("llama"), np.array(target.tokenizer.encode(TEXT))
    table = respelling_for(target, small)
    model, size = Respelt(small, table._replace(start=np.array(start))), len(tokens)

    @jax.jit
    def read(model):
        stale = np.r_[tokens[:-6], [3] * 6][None]
        first, cache = model(stale, jnp.arange(size)[None], model.init_cache(1, size))
        last, _ = model(tokens[None, -6:], jnp.arange(size - 6, size)[None], cache)
        return jnp.concatenate([first[0, :-6], last[0]])

    opening = [start] * (start != NONE)
    ends = np.cumsum([len(spelling(table, token)) for token in tokens]) + len(opening) - 1
    expected = np.asarray(logits_of(small, [*opening, *TEXT.encode()]))[ends][:, table.twins]
    assert size < len(TEXT) - 10
    np.testing.assert_allclose(
        read(model), np.where(table.twins == NONE, -np.inf, expected), atol=1e-4
    )


@pytest.mark.parametrize("shape", [{"num_draft": 3}, pytest.param({"tree": 6}, marks=real)])
def test_greedy_text_is_the_targets(target, tiny, shape):
    options = {"max_new_tokens": 40, "stop_tokens": [], "logit_bias": {2: 3, 5: 3}}
    out = specjax.generate(target, TEXT[:11], draft=tiny("llama"), **shape, **options)
    assert out.tokens == specjax.generate(target, TEXT[:11], **options).tokens
    assert out.stats.drafted


@pytest.fixture
def renumbered(tmp_path):
    """The model "llama", with other ids for the same tokens."""
    folder = checkpoints.write_tokenizer(checkpoints.write_llama(tmp_path / "renumbered"), shift=1)

    def renumber(tensors):
        for name in "model.embed_tokens.weight", "lm_head.weight":
            tensors[name][:256] = np.roll(tensors[name][:256], 1, 0)

    checkpoints.edit_tensors(folder, renumber)
    return folder


@real
def test_distilling_measures_the_given_draft_as_it_decodes(folders, renumbered, tmp_path):
    result = train(folders["llama"], renumbered, tmp_path / "run", steps=1, learning_rate=1e-9)
    assert min(result.alpha_before, result.alpha_after) > 0.9


@real
def test_a_draft_that_only_numbers_its_tokens_otherwise_is_always_right(tiny, renumbered):
    options = {
        "num_draft": 4,
        "max_new_tokens": 40,
        "stop_tokens": [],
        "logit_bias": {258: -np.inf},
    }
    options |= {"temperature": 1.0, "seed": 0}
    for mesh in None, "data=2,model=2":
        pair = tiny("llama", "jax", mesh=mesh), specjax.load(renumbered, backend="jax")
        outs = specjax.generate_batch(pair[0], [TEXT, "Hi"], draft=pair[1], **options)
        assert [out.stats.tokens_per_round for out in outs] == [5, 5]
    with gpu():
        big, small = map(on_a_gpu, (tiny("llama", "jax"), pair[1]))
        assert specjax.generate(big, TEXT, draft=small, **options).stats.tokens_per_round == 5


@real
def test_it_keeps_the_drafters_contract(target, tiny):
    testing.check_drafter(tiny("llama"), target)


@real
def test_rows_that_share_a_prefix_draft_as_they_would_alone(target, tiny):
    options = {"draft": tiny("llama"), "num_draft": 3, "max_new_tokens": 12, "temperature": 1.0}
    prompts, seeds = [TEXT * 3 + end for end in ("a", " in", "b")], [1, 2, 3]
    outs = specjax.generate_batch(
        target, prompts, batch_size=2, seed=specjax.PerPrompt(seeds), **options
    )
    assert all(out.stats.cached_tokens > 50 for out in outs[1:])
    for prompt, seed, out in zip(prompts, seeds, outs, strict=True):
        alone = specjax.generate(target, prompt, seed=seed, **options)
        assert (out.tokens, out.stats.overlap) == (alone.tokens, pytest.approx(alone.stats.overlap))


@pytree
class Unnormalised(ModelDrafter):
    """With a `share` below 1, it reports the draft's own q, some of which lay on other tokens."""

    share: float = field(default=1.0)

    def propose(self, state, context):
        proposal, state = super().propose(state, context)
        return proposal._replace(probs=self.share * proposal.probs), state


def test_sampled_text_has_the_targets_law_only_with_the_q_that_was_drawn_from():
    big, prompt = Table(1.5 * toy_model(0, vocab_size=3).logits), [0, 1, 2, 2]
    pieces = np.pad(
        [[NONE, 3], [2, 0], [NONE, 1]], ((0, 0), (LONGEST - 2, 0)), constant_values=NONE
    )
    table = Respelling(*map(np.int32, (pieces, [3, NONE, 1])), np.array(NONE, np.int32))
    options = Options(temperature=1.0, max_new_tokens=5, num_draft=3)

    def fit(share):
        drafter = Unnormalised(Respelt(toy_model(1, vocab_size=4), table), share)
        given = big, drafter, verify.verifier("block"), options, *repeated(prompt, 8_000), 9
        state = rollout(jax.random.key(0), *given)
        assert state.counts.accepted.mean() > 0.5
        return laws.p_value(state.tokens[:, 4:], laws.joint_law(big, prompt, 5, temperature=1.0))

    assert fit(1.0) > laws.LEVEL > fit(0.6)


def test_a_head_and_a_recurrent_draft_are_refused(target, tiny):
    head = tiny("head")
    head = replace(head, description=replace(head.description, tokenizer=tiny("llama").tokenizer))
    for small in head, tiny("lfm2"):
        with pytest.raises(specjax.ModelError, match=r"tokenizers differ \(id 1 is 'th'"):
            draft.drafter(small, target)


@real
def test_plan_reports_the_overlap(target, tiny):
    options = {"num_drafts": [3], "max_new_tokens": 8, "logit_bias": {2: 99}}
    found = specjax.plan(target, {"bytes": tiny("llama"), "lookup": "lookup"}, [TEXT], **options)
    shares = [(part.shared_vocabulary, part.shared_text) for part in found.candidates.values()]
    assert shares == [(pytest.approx(252 / 259), 0), (None, None)]


@real
@pytest.mark.parametrize("changes", [{}, {"layers": 1}])
def test_distilling_gives_it_the_targets_vocabulary(wordy, folders, target, tmp_path, changes):
    train(wordy, folders["llama"], tmp_path / "run", steps=1, learning_rate=1e-9, **changes)
    trained = specjax.load(tmp_path / "run")
    assert trained.tokenizer == target.tokenizer
    old, new = (m.unpacked("embedding.weight") for m in (specjax.load(folders["llama"]), trained))
    np.testing.assert_allclose(new[7:258], old[7:258], atol=1e-6)
    np.testing.assert_allclose(new[3], old[list(b" the")].mean(0), atol=1e-6)


def test_sentencepiece_prefers_whole_tokens_to_raw_bytes(wordy, tmp_path):
    """As in Gemma's vocabulary, the newline comes before the raw bytes."""
    names = ["\n", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "th"]
    model = {"type": "BPE", "vocab": {n: i for i, n in enumerate(names)}, "merges": [["t", "h"]]}
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    decoder = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
    definition = {"version": "1.0", "pre_tokenizer": space, "decoder": decoder}
    definition["model"] = model | {"byte_fallback": True}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    pieces, words = read_tokenizer(tmp_path), read_tokenizer(wordy)
    table = respelling(words, pieces, 259)
    assert [names[i] for i in spelling(table, WORDS["the"])] == ["th", "e"]
    assert [names[i] for i in spelling(table, WORDS["Ġthe"])] == ["▁", "th", "e"]
    assert table.twins[ord("\n")] == 0
    assert respelling(pieces, words, len(names)).twins[[0, 1 + ord("\n")]].tolist() == [10, NONE]
