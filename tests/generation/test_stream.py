from dataclasses import dataclass, field

import jax
import pytest

import specjax
from specjax.text.tokenizer import Tokenizer
from tests.support.checkpoints import END, VOCAB


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reciter:
    """Says its script, whatever it is told."""

    script: jax.Array
    tokenizer: Tokenizer = field(metadata={"static": True})
    vocab_size, context_length, stop_tokens = VOCAB, 64, (END,)

    def init_cache(self, batch, capacity):
        return ()

    def __call__(self, tokens, positions, cache):
        return jax.nn.one_hot(self.script.take(positions, mode="clip"), VOCAB), cache


TEXT = "你好 🦜 café"


@pytest.fixture
def reciter(tiny):
    return Reciter(jax.numpy.array([*TEXT.encode(), END]), tiny("llama").tokenizer)


@pytest.mark.parametrize("num_draft", [0, 1, 4])
def test_a_character_is_never_split(reciter, num_draft):
    pieces = list(specjax.stream(reciter, "x", draft=reciter, num_draft=num_draft))
    whole = pieces[-1].completion
    assert "".join(piece.text for piece in pieces) == whole.text == TEXT
    assert [t for piece in pieces for t in piece.tokens] == whole.tokens == [*TEXT.encode(), END]
    assert len(pieces) == whole.stats.rounds
    assert not any(piece.completion for piece in pieces[:-1])


def test_a_character_cut_by_the_budget_is_marked(reciter):
    assert specjax.generate(reciter, "x", max_new_tokens=4).text == "你\N{REPLACEMENT CHARACTER}"


def test_bad_input_is_refused_before_the_first_piece_is_asked_for(reciter):
    with pytest.raises(specjax.PromptError):
        specjax.stream(reciter, "")
