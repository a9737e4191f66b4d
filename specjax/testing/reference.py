"""A slow and plain reference for the sampling options: one token at a time, in float64."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def next_probs(
    logits: ArrayLike,
    prompt: Sequence[int] = (),
    output: Sequence[int] = (),
    *,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    min_new_tokens: int = 0,
    stop_tokens: Sequence[int] = (),
    temperature: float = 0.0,
    **filters: Any,
) -> np.ndarray:
    """Returns the distribution of the token after a prompt and some output, under the options."""
    logits = np.array(logits, np.float64)
    for token, amount in (logit_bias or {}).items():
        logits[token] += amount
    for token in {*prompt, *output}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token, count in Counter(output).items():
        logits[token] -= presence_penalty + count * frequency_penalty
    if len(output) < min_new_tokens:
        logits[list(stop_tokens)] = -np.inf
    return filtered(logits, temperature, **filters)


def filtered(
    logits: ArrayLike,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> np.ndarray:
    """Returns the softmax at a temperature, after top-k, top-p and min-p in that order."""
    logits = np.asarray(logits, np.float64)
    if temperature == 0:
        return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
    probs = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-logits)
    probs[logits < logits[order[:top_k] if top_k else order].min()] = 0
    before = np.cumsum(probs[order]) - probs[order]
    probs[logits < logits[order[before < top_p * probs.sum()]].min()] = 0
    probs[probs < min_p * probs.max()] = 0
    return probs / probs.sum()
