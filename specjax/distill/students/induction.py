"""First weights with which an EAGLE-3 head can already copy from its context.

Much of what a draft gets right has come before: a name, a number, the rest of a phrase. The circuit
that does this, an induction head (Olsson et al., arXiv 2209.11895), is slow to emerge from noise.
But a position here holds a token and the state before it, so one layer can be wired to do it: the
query is the token, the key is the token before, and the value is the token itself.
"""

import numpy as np

from specjax.models.config import Config

_MATCH = 9.0
"""The attention score of a position that follows the query's own token."""
_DIRECTIONS = 256
"""How many of the embeddings' main axes are used to tell tokens apart."""
_COPY = 0.25
"""The weight of a copied embedding in the layer's output."""
_OUTPUT_GAIN, _INPUT_GAIN = 0.1, 0.3
"""They scale down the noise in the layer's outputs and in `fc`, which would drown the copy."""
_LEAST_SPREAD = 1e-2
"""Whitening would blow up an axis along which the embeddings hardly vary."""


def add_induction(
    weights: dict[str, np.ndarray], config: Config, embeddings: np.ndarray, rng: np.random.Generator
) -> None:
    """Writes the circuit, in place, into weights that are noise of unit gain.

    The first of the target's states that the head reads must be the embedding.
    """
    width, size, count = config.width, config.head_size, config.kv_heads
    qkv, output = weights["layers.0.qkv.weight"], weights["layers.0.output.weight"]
    queries = qkv[: config.heads * size].reshape(count, -1, size, 2, width)
    keys, values = qkv[config.heads * size :].reshape(2, count, size, 2, width)
    outputs = output.reshape(width, count, -1, size)
    output *= _OUTPUT_GAIN
    weights["layers.0.down.weight"] *= _OUTPUT_GAIN

    # Shuffled, or the logits would read the state as a vote for the token before.
    shuffle, fc = rng.permutation(width), weights["fc.weight"]
    fc[:, :width] = np.eye(width)[shuffle]
    share = np.sqrt(width) / np.linalg.norm(fc)
    fc *= _INPUT_GAIN

    axes, whitening = _principal_axes(embeddings)
    slow = np.flatnonzero(np.arange(size) % (size // 2) >= size // 4)  # rotary hardly turns these
    gain = np.sqrt(_MATCH * np.sqrt(size) / len(slow))
    for group in range(min(count, max(1, config.heads // 3), len(axes) // size)):
        basis = whitening[:_DIRECTIONS]
        sketch = gain * np.linalg.qr(rng.normal(size=(len(basis), len(slow))))[0].T @ basis
        queries[group, -1], keys[group, slow], values[group] = 0, 0, 0
        queries[group, -1, slow, 0], keys[group, slow, 1] = sketch, sketch[:, shuffle] / share
        part = slice(group * size, (group + 1) * size)
        values[group, :, 0], outputs[:, group, -1] = whitening[part], _COPY * axes[part].T
    if config.heads > count:
        queries[:, 0] = keys  # these attend to positions like their own


def _principal_axes(embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The main axes of normed embeddings, and the same scaled to give unit variance.

    The first is left out, since it is the mean that all tokens share.
    """
    normed = embeddings / np.sqrt((embeddings**2).mean(-1, keepdims=True) + 1e-12)
    _, spread, axes = np.linalg.svd(normed / np.sqrt(len(normed)), full_matrices=False)
    return axes[1:], axes[1:] / spread[1:, None].clip(_LEAST_SPREAD)
