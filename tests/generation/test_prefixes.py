"""Prompts that start alike are read once, and lookup may copy from other answers."""

import numpy as np
import pytest

import specjax
from specjax.draft import Lookup
from specjax.generation.answers import Answers
from specjax.generation.prefixes import Prefixes, Start
from specjax.testing.table import toy_model
from tests.support import laws
from tests.support.table import counter

SYSTEM = np.random.default_rng(0).integers(256, size=150).tolist()
SLOW = [
    pytest.param(*case, marks=pytest.mark.real)
    for case in [
        ("llama", "head", {}),
        ("llama", "dspark", {}),
        ("gemma", "near", {}),
        ("llama", "near", {"backend": "jax"}),
        ("llama", "head", {"backend": "jax"}),
        ("llama", "near", {"mesh": "data=2,model=4"}),
    ]
]


def read(outs):
    return sum(out.stats.prompt_tokens - out.stats.cached_tokens for out in outs)


@pytest.mark.parametrize(("name", "drafter", "held"), [("llama", "near", {}), *SLOW])
def test_a_shared_prefix_changes_neither_the_text_nor_the_drafts(tiny, name, drafter, held):
    target = tiny(name, **held)
    options = {"draft": tiny(drafter, **held), "num_draft": 4, "max_new_tokens": 20}
    prompts = [[*SYSTEM, 1, 2], [*SYSTEM[:77], 3], [*SYSTEM, 4], [5, 6], SYSTEM[:40]]
    outs = specjax.generate_batch(target, prompts, n=2, batch_size=3, **options)
    assert read(outs) < 200
    for index, out in enumerate(outs):
        alone = specjax.generate(target, prompts[index // 2], **options)
        assert (out.tokens, out.stats.accepted) == (alone.tokens, alone.stats.accepted)
        assert out.stats.overlap == pytest.approx(alone.stats.overlap, abs=1e-3)


def test_samples_differ_and_the_first_does_not_depend_on_their_number(tiny):
    options = {"draft": tiny("near"), "num_draft": 4, "max_new_tokens": 20, "temperature": 1.0}
    outs = specjax.generate_batch(tiny("llama"), [SYSTEM], n=8, batch_size=3, seed=0, **options)
    assert read(outs) == len(SYSTEM) + 7
    assert len({tuple(out.tokens) for out in outs}) == 8
    assert outs[0].tokens == specjax.generate(tiny("llama"), SYSTEM, seed=0, **options).tokens


@pytest.mark.parametrize("n", [0, 1.5, "2", 2**20])
def test_a_bad_number_of_samples(n):
    with pytest.raises(specjax.OptionError, match="n must be"):
        specjax.generate_batch(toy_model(0), [[0]], n=n)


def test_an_engine_reads_a_group_and_a_chats_earlier_turns_once(tiny):
    options = {"draft": tiny("near"), "num_draft": 4, "max_new_tokens": 20, "stop_tokens": []}
    with specjax.Engine(tiny("llama"), batch_size=3, **options) as engine:
        outs = [request.result() for request in engine.submit_group(SYSTEM, 8)]
        turn = [*SYSTEM, *outs[0].tokens, 7, 8]
        later = engine.submit(turn).result()
    assert (read(outs), read([later])) == (len(SYSTEM) + 7, 3)
    assert later.tokens == specjax.generate(tiny("llama"), turn, **options).tokens


def test_a_row_that_holds_another_chat_is_spared():
    prefixes, chat = Prefixes(3), np.arange(100)
    prefixes.hold(1, chat)
    assert prefixes.start(np.append(chat[:20], [0, 0]), [0, 1, 2], [0] * 3) == Start(0, 1, 20)
    assert prefixes.start(np.append(chat, 0), [0, 1, 2], [0] * 3) == Start(1, 1, 99)


def test_lookup_copies_from_an_earlier_answer():
    options = {"max_new_tokens": 20, "num_draft": 4, "batch_size": 1, "n": 2}
    first, second = specjax.generate_batch(counter(), [[0, 1]], draft=Lookup.shared(64), **options)
    assert first.tokens == second.tokens == list(range(2, 22))
    assert (first.stats.accepted, second.stats.rounds) == (0, 4)


@pytest.mark.real
@pytest.mark.parametrize("lenient", [False, True])
def test_copying_from_siblings_keeps_the_law(lenient):
    target, verifier = toy_model(0, vocab_size=3), "lenience:0.6" if lenient else "block"
    options = {"temperature": 1.0, "max_new_tokens": 4, "num_draft": 3, "verifier": verifier}
    draft = Lookup.shared(64, min_match=1)
    outs = specjax.generate_batch(target, [[0, 1]], n=3000, seed=0, draft=draft, **options)
    law = laws.joint_law(target, [0, 1], 4, temperature=1.0)
    assert sum(out.stats.accepted for out in outs) > 1000
    assert (laws.p_value(np.array([out.tokens for out in outs]), law) < laws.LEVEL) == lenient


def test_an_answer_is_hidden_from_a_request_with_the_same_random_numbers():
    def request(seed):
        options = {"temperature": 1.0, "seed": seed}
        return specjax.generation.request.prepare(toy_model(0), [[0]], options)[0]

    answers = Answers(8)
    answers.record(0, request(5), np.array([0, 3, 3]))
    assert 3 in answers.memory({1: request(6)})
    assert 3 not in answers.memory({1: request(5)})
