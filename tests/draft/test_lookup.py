import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.draft import Context, Lookup
from tests.support.table import counter


@jax.jit
def propose(tokens, lengths):
    context = Context(tokens, lengths, jnp.full(len(tokens), 4), 4, 3, None)
    return Lookup(min_match=2).propose((), context)[0]


def by_search(row):
    for size in range(min(32, len(row) - 1), 1, -1):
        for end in range(len(row) - 1, size - 1, -1):
            if row[end - size : end] == row[-size:]:
                return (row[end:] * 4)[:4]
    return []


def test_it_copies_from_the_latest_longest_match():
    random = np.random.default_rng(0)
    tokens, lengths = random.integers(3, size=(300, 60)), random.integers(1, 60, size=300)
    tokens[:5] = 1
    found = jax.device_get(propose(tokens, lengths))
    for row, length, drafts, count in zip(tokens, lengths, found.tokens, found.counts, strict=True):
        assert drafts[:count].tolist() == by_search(row[:length].tolist())


def test_a_long_match_takes_over_from_the_model():
    useless, prompt = counter(stride=7), [*range(32), 0]
    pieces = specjax.stream(
        counter(), prompt, draft=[useless, "lookup"], num_draft=4, max_new_tokens=13
    )
    assert [(piece.drafted, piece.accepted) for piece in pieces] == [(4, 0)] * 3 + [(4, 4)] * 2


def test_the_model_takes_over_again_when_the_match_ends():
    model = counter()
    prompt = [*range(20), 9, 9, *range(4)]
    pieces = list(
        specjax.stream(model, prompt, draft=["lookup", model], num_draft=4, max_new_tokens=27)
    )
    assert [piece.accepted for piece in pieces] == [4, 4, 4, 1, 4, 4]


@pytest.mark.parametrize("choice", [[], ["lookup", "lookup"], [None, "lookup"], "look-up"])
def test_other_combinations_are_refused(choice):
    with pytest.raises(specjax.OptionError, match='"lookup"'):
        specjax.generate(counter(), [0], draft=choice)
