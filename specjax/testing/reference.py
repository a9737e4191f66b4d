"""A slow and plain reference for the sampling options: one token at a time, in float64."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from specjax.sampling import Options


def next_probs(
    logits: ArrayLike, prompt: Sequence[int], output: Sequence[int], options: Options
) -> np.ndarray:
    """Returns the distribution of the next token, under options as a user writes them."""
    logits, penalty = np.array(logits, np.float64), options.repetition_penalty
    for token, amount in (options.logit_bias or {}).items():
        logits[token] += amount
    for token in {*prompt, *output}:
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token, count in Counter(output).items():
        logits[token] -= options.presence_penalty + count * options.frequency_penalty
    if len(output) < options.min_new_tokens:
        logits[list(options.stop_tokens)] = -np.inf
    return filtered(logits, options.temperature, options.top_k, options.top_p, options.min_p)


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
