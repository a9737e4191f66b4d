from dataclasses import dataclass, field

import jax
import pytest

import specjax
from specjax.text.stops import StopStrings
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


@pytest.mark.parametrize("num_draft", [0, 4])
def test_a_character_is_never_split(reciter, num_draft):
    pieces = list(specjax.stream(reciter, "x", draft=reciter, num_draft=num_draft))
    whole = pieces[-1].completion
    assert "".join(piece.text for piece in pieces) == whole.text == TEXT
    assert [t for piece in pieces for t in piece.tokens] == whole.tokens == [*TEXT.encode(), END]
    assert len(pieces) == whole.stats.rounds
    assert not any(piece.completion for piece in pieces[:-1])


@pytest.mark.parametrize("num_draft", [0, 4])
@pytest.mark.parametrize(
    ("options", "text", "read"),
    [
        ({"stop": "好"}, "你", "你好"),
        ({"stop": ["café", " 🦜 c"]}, "你好", "你好 🦜 c"),
        ({"stop": ["ca", "a"]}, "你好 🦜 ", "你好 🦜 ca"),
        ({"stop": " ", "min_new_tokens": 7}, "你好 🦜", "你好 🦜 "),
        ({"stop": "🦜", "max_new_tokens": 7}, "你好 ", "你好 "),
        ({"stop": " c", "max_new_tokens": 12}, "你好 🦜 ", "你好 🦜 "),
    ],
)
def test_stop_strings(reciter, num_draft, options, text, read):
    pieces = list(specjax.stream(reciter, "x", draft=reciter, num_draft=num_draft, **options))
    whole = pieces[-1].completion
    assert "".join(piece.text for piece in pieces) == whole.text == text
    assert [t for piece in pieces for t in piece.tokens] == whole.tokens == list(read.encode())
    assert len(whole.logprobs) == len(whole.sampling_logprobs) == len(whole.tokens)
    assert whole.finish_reason == ("length" if text == read else "stop")
    assert whole.stats.accepted == sum(piece.accepted for piece in pieces) <= len(whole.tokens)


def test_a_stop_string_inside_a_token():
    stops = StopStrings(["lo w"])
    assert [stops.push("hel"), stops.push("low l"), stops.push("o world")] == ["he", "llow ", ""]
    assert stops.found


def test_a_character_cut_by_the_budget_is_marked(reciter):
    out = specjax.generate(reciter, "x", draft=reciter, num_draft=4, max_new_tokens=4)
    assert out.text == "你\N{REPLACEMENT CHARACTER}"


def test_bad_input_is_refused_before_the_first_piece_is_asked_for(reciter):
    with pytest.raises(specjax.PromptError):
        specjax.stream(reciter, "")
