"""The contract of a `Model`."""

from typing import Any

import jax
import numpy as np

from specjax.decode.parts import check_pytrees
from specjax.models import Model
from specjax.ops import PADDING
from specjax.testing.basics import expect, expect_batched

_BATCH, _WIDTH = 3, 5


@jax.jit
def _call(model: Model, tokens: Any, positions: Any, cache: Any) -> tuple[Any, Any]:
    return model(tokens, positions, cache)


def check_model(model: Model, *, length: int = 24, tolerance: float = 1e-3) -> None:
    """Uses the cache as speculation does, and compares the logits with those of a single pass.

    `length` should reach past any sliding window. A 16-bit model needs a larger `tolerance`.
    """
    expect(isinstance(model, Model), "A model needs vocab_size, context_length and init_cache.")
    check_pytrees(model=model)
    length, random = min(length, model.context_length), np.random.default_rng(0)
    tokens = random.integers(model.vocab_size, size=(_BATCH, length), dtype=np.int32)
    expected = np.stack([single_pass(model, row) for row in tokens])
    expect(expected.shape[2:] == (model.vocab_size,), "Logits must be [batch, tokens, vocab_size].")
    cache = model.init_cache(_BATCH, length)
    expect_batched(cache, _BATCH, "The cache")

    rows, slots, starts = np.arange(_BATCH)[:, None], np.arange(_WIDTH), np.zeros((_BATCH, 1), int)
    while starts.min() < length:
        # Each row reads some right tokens, then some wrong ones to roll back, then padding.
        right, read = np.sort(random.integers(_WIDTH + 1, size=(2, _BATCH, 1)), 0)
        at = (starts + slots).clip(max=length - 1)
        live, kept = ((slots < n) & (starts + slots < length) for n in (read, right))
        block = np.where(kept, tokens[rows, at], random.integers(model.vocab_size, size=at.shape))
        positions = np.where(live, at, PADDING)
        logits, cache = _call(model, block.astype(np.int32), positions.astype(np.int32), cache)
        error = np.abs(np.asarray(logits)[kept] - expected[rows, at][kept]).max(initial=0)
        expect(
            error <= tolerance,
            f"At positions {at[kept].tolist()}, logits differ by {error:.3g} from a single pass. "
            "A token must see only its own row up to its own position, a write must replace what "
            "was at that position, and a token at PADDING must not be stored.",
        )
        starts = starts + right


def single_pass(model: Model, tokens: Any) -> np.ndarray:
    """The logits after each token, from an empty cache."""
    tokens = np.asarray(tokens, np.int32)[None]
    positions = np.arange(tokens.shape[1], dtype=np.int32)[None]
    return np.asarray(_call(model, tokens, positions, model.init_cache(*tokens.shape))[0])[0]
