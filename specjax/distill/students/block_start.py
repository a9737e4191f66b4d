"""The shape and the first weights of a new block drafter.

A block's rows start as mask tokens, so all that they know must come through attention. From noise
that takes many steps to learn, and a short run has few. So the drafter starts with three circuits:

- The context holds each token, beside those parts of the target's states that best predict the
  tokens around it.
- Most heads read the context at a fixed distance back, by the rotary embedding alone.
- The last layer's others copy a token, as induction heads do (Olsson et al., arXiv 2209.11895).

The Markov head starts from the counts of pairs of tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from specjax.distill.data.shard import Sample
from specjax.distill.settings import Settings
from specjax.distill.students.bigrams import markov_from_counts
from specjax.distill.students.head import usual_vocab
from specjax.distill.students.protocol import Samples
from specjax.machine import default_device
from specjax.models.config import Rotary
from specjax.models.families.blocks import SPECULATORS
from specjax.models.heads.dflash import DflashConfig
from specjax.models.model import Description, Pretrained
from specjax.text.chat import common_length

Arrays = dict[str, np.ndarray]

_HEAD_SIZE, _WIDTH_FOR_A_KEY, _MOST_KEYS = 128, 288, 8
"""A row learns of the context only through its values, so it has more than the target's heads."""
_WINDOW, _THETA = 2048, 1e6
"""A window makes a layer causal within the block, which lets training cut blocks short. With so
slow a rotation, half of a head's features hardly turn within it."""
_FITTED_TOKENS = 24_000
"""The context is fitted to so many tokens' states, or for a wide target to two for each feature."""
_NEIGHBOURS = {-1: 1.0, -2: 1.0, -3: 1.0, 1: 0.5, 2: 1.5, 3: 1.5, 4: 1.5}
"""The tokens that the context should tell of, by their distance, with their weights. The one before
comes first. The next one counts least, since the anchor gives it away."""
_LEAST_VARIANCE, _RIDGE = 0.05, 0.1
"""Whitening and regression would otherwise blow up the directions in which the data hardly vary."""
_QUICKEST = 0.08
"""A head aims with the features that turn by at least so many radians a position."""
_SHARPNESS, _AIM_NOISE = 1.5, 0.3
"""These norms and this noise leave some weight beside the aim, so that gradients can move it."""
_COPY, _OUTPUT_NOISE, _DOWN_NOISE, _LOGITS, _CONTEXT = 0.6, 0.3, 0.6, 0.75, 0.8
"""First scales: of a copied token, of attention's and the MLP's outputs, of the logits against the
target's, and of the context's two parts. They were tuned on short runs for SmolLM2-135M."""


def design(target: Description, settings: Settings) -> Description:
    """It reads the embedding and three states from before the last, which vLLM cannot give."""
    theirs, on_cpu = target.config, default_device().platform == "cpu"
    depth, width, layers = theirs.layers, theirs.width, settings.head_layers or (1 if on_cpu else 5)
    keys, vocab = (
        min(max(3, 1 + width // _WIDTH_FOR_A_KEY), _MOST_KEYS),
        usual_vocab(target, settings),
    )
    is_dspark = settings.head_type == "dspark"
    config = DflashConfig(
        vocab_size=theirs.vocab_size,
        context_length=theirs.context_length,
        width=width,
        mlp_width=width * 4 // 3 if on_cpu else 3 * width,
        layers=layers,
        heads=keys * max(1, settings.unroll - 1),
        kv_heads=keys,
        head_size=min(_HEAD_SIZE, 1 << (width // 4).bit_length() - 1),
        norm="rms",
        epsilon=1e-6,
        activation="swiglu",
        rotary=Rotary(_THETA),
        tied=False,
        qkv_bias=True,
        output_bias=True,
        windows=(_WINDOW,) * layers,
        qk_norm=True,
        draft_vocab=vocab,
        target_width=width,
        features=tuple(sorted({0, depth * 3 // 10, depth * 2 // 3, depth - 1})),
        block_size=settings.unroll + (not is_dspark),
        from_anchor=is_dspark,  # each method's own layout, which is what other engines expect
        mask_token=theirs.vocab_size - 1,
        causal_layers=tuple(range(layers)),
        markov_rank=min(128 if on_cpu else 256, vocab) if is_dspark else 0,
        confidence="joint" if is_dspark else None,
        own_head=vocab < theirs.vocab_size,
    )
    return Description("a new head", config, None, (), ())


def noise(config: DflashConfig, target: Pretrained, seed: int) -> Arrays:
    """Matrices of unit gain, under the target's final norm. `fit` wires them once there is data."""
    rng, weights = np.random.default_rng(seed), {}
    for name in SPECULATORS.sources(config):
        module, kind = name.split(".")[-2:]
        shape = config.weight_shape(module)[: 1 if kind == "bias" else 2]
        gain = {"output": _OUTPUT_NOISE, "down": _DOWN_NOISE, "predecessors": 0}.get(module, 1)
        if len(shape) == 2:
            weights[name] = (
                rng.standard_normal(shape, np.float32) * gain / np.float32(shape[1] ** 0.5)
            )
        else:
            weights[name] = np.full(shape, module.endswith("norm"), np.float32)
    weights["norm.weight"] = _LOGITS * target.config.logit_scale * target.unpacked("norm.weight")
    return weights


class _Code(NamedTuple):
    """The main axes of the normed embeddings. The first is the mean that all tokens share."""

    axes: np.ndarray
    """[width, width], one in each row."""
    reader: np.ndarray
    """From a normed embedding to its code: a quarter as many numbers, each of unit variance."""

    @property
    def unused(self) -> np.ndarray:
        """The axes that tell tokens apart least, where the context keeps the target's states."""
        return self.axes[1 + len(self.reader) :]


def fit(
    weights: Arrays,
    config: DflashConfig,
    target: Pretrained,
    kept: np.ndarray,
    texts: Sequence[Sample],
    scored: Samples,
) -> np.ndarray:
    """Writes the circuits into `noise`, in place. Returns the whitening of each of the states.

    `kept` are the tokens that it drafts, and the context's matrix will take whitened states.
    """
    _, features = config.weight_shape("context")
    tokens, states = _gathered(scored, max(_FITTED_TOKENS, 2 * features))
    embeddings = _normed(target.unpacked("embedding.weight"))
    counts = np.bincount(tokens[:, 0], minlength=len(embeddings))[kept]
    shares = np.sqrt(counts + 1 / len(kept), dtype=np.float32)  # so that rare tokens count too
    shares = np.sqrt(shares / shares.sum())[:, None]
    variances, axes = _main_axes((x := shares * embeddings[kept]).T @ x)
    own = slice(1, 1 + config.width // 4)
    code = _Code(axes, axes[own] / np.sqrt(variances[own, None] + _LEAST_VARIANCE / 10))

    whitening = np.stack([_whitening(x.astype(np.float32)) for x in states.swapaxes(0, 1)])
    mixed, previous = _context(states, whitening, embeddings, tokens, code)
    weights["context.weight"] = mixed.astype(np.float32)
    votes = _normed(target.unpacked(target.config.head_name)[kept] * weights["norm.weight"][None])
    votes = (shares * votes).T @ x @ code.reader[: config.head_size].T
    for layer in range(config.layers):
        _aim(weights, config, layer, code)
    _copy(weights, config, code, previous, scipy.linalg.polar(votes)[0])
    if config.markov_rank:
        factors = markov_from_counts(texts, kept, config.markov_rank)
        weights["predecessors.weight"], weights["successors.weight"] = factors
    return whitening


def _gathered(scored: Samples, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """For about so many positions: their tokens with the neighbours, and the target's states.

    A text's first position is left out, since its states are far larger than any other's. So is the
    opening that it shares with the text before, which would outweigh the rest.
    """
    tokens, states, before = [], [], list[int]()
    for text, start, _, features in scored:
        assert features is not None
        shared, before = common_length(text[:start].tolist(), before), text[:start].tolist()
        places = np.arange(min(max(1, shared), len(features) - 1), len(features))
        tokens.append(text.take(np.add.outer(places, [0, *_NEIGHBOURS]), mode="clip"))
        states.append(features[places])
        if (wanted := wanted - len(places)) <= 0:
            break
    return np.concatenate(tokens), np.concatenate(states)


def _whitening(x: np.ndarray) -> np.ndarray:
    """The matrix that gives these rows' features unit variance and no correlation."""
    scales = np.sqrt((x**2).mean(0) + 1e-12)
    variances, axes = _main_axes((x := x / scales[None]).T @ x / len(x))
    return axes.T @ (axes / np.sqrt(variances[:, None] + _LEAST_VARIANCE)) / scales[None]


def _context(
    states: np.ndarray,
    whitening: np.ndarray,
    embeddings: np.ndarray,
    tokens: np.ndarray,
    code: _Code,
) -> tuple[np.ndarray, np.ndarray]:
    """The context's matrix, and what reads from the context the code of the token before.

    The token lies where its normed embedding would, so that keys and values serve the anchor too.
    The rest is a reduced-rank regression of its neighbours' codes on the states.
    """
    each = zip(states.swapaxes(0, 1), whitening, strict=True)
    x = np.hstack([state.astype(np.float32) @ matrix.T for state, matrix in each])
    codes = embeddings @ code.reader.T
    y = np.hstack([codes[tokens[:, 1 + i]] * w for i, w in enumerate(_NEIGHBOURS.values())])
    moments = x.T @ x / len(x)
    ridge = moments + _RIDGE * np.eye(len(moments), dtype=np.float32)
    predictor = scipy.linalg.solve(ridge, x.T @ y / len(x), assume_a="pos").T
    variances, axes = (v[: len(code.unused)] for v in _main_axes(predictor @ moments @ predictor.T))
    spreads = np.sqrt(variances + _LEAST_VARIANCE / 10)
    scales = np.sqrt(spreads * spreads.mean())[:, None]  # half way to whitening, at unit variance
    matrix, used = code.unused.T @ (axes / scales) @ predictor, code.axes[: -len(code.unused)]
    size = np.sqrt((states[:, 0].astype(np.float32) ** 2).mean())
    matrix[:, : len(whitening[0])] += used.T @ used @ np.linalg.inv(whitening[0]) / size
    return _CONTEXT * matrix, (axes * scales).T[: len(code.reader)] @ code.unused


def _aim(weights: Arrays, config: DflashConfig, layer: int, code: _Code) -> None:
    """Each key's heads look 1, 2, 3 and so on positions back.

    In the first layer, the first key's value is the token there, and the others' are its states.
    """
    assert config.rotary is not None
    size, name = config.head_size, f"layers.{layer}"
    queries, keys, values, _ = _heads(weights, config, layer)
    query_bias = weights[f"{name}.qkv.bias"].reshape(config.kv_heads, -1, 2, size // 2)
    key_bias = weights[f"{name}.kv.bias"].reshape(2, config.kv_heads, 2, size // 2)[0]
    speeds = config.rotary.frequencies(size)
    amplitudes = (quick := speeds > _QUICKEST) * np.sqrt(size / quick.sum())
    angles = np.outer(1 + np.arange(query_bias.shape[1]), speeds)
    for key in range(config.kv_heads - (layer == config.layers - 1)):
        queries[key] *= _AIM_NOISE
        keys[key] *= _AIM_NOISE
        key_bias[key, 0] = amplitudes
        query_bias[key] = np.stack([np.cos(angles), -np.sin(angles)], 1) * amplitudes[None, None]
        states = code.unused.take(range((key - 1) * size, key * size), 0, mode="wrap")
        if layer == 0:
            values[key] = _CONTEXT * states if key else code.reader[:size]
    for norm in "q_norm", "k_norm":
        weights[f"{name}.{norm}.weight"] *= _SHARPNESS


def _copy(
    weights: Arrays, config: DflashConfig, code: _Code, previous: np.ndarray, votes: np.ndarray
) -> None:
    """The last key's heads vote for the token that they find, wherever it lies.

    The first looks for a place that follows the row's own token. The others must learn where to.
    """
    size = config.head_size
    queries, keys, values, outputs = (x[-1] for x in _heads(weights, config, config.layers - 1))
    slow = np.arange(size) % (size // 2) >= size // 4
    queries[:, ~slow], keys[~slow] = 0, 0
    keys[slow] = (own := previous[: size // 2]) / np.linalg.norm(own, axis=1).mean()
    queries[0, slow], values[:] = 2 * code.reader[: size // 2], code.reader[:size]
    outputs[:] = _COPY * votes.T[None]


def _heads(weights: Arrays, config: DflashConfig, layer: int) -> tuple[np.ndarray, ...]:
    """Views of a layer's queries, keys, values and outputs. Each is [keys, ..., size, width]."""
    name, count, size = f"layers.{layer}", config.kv_heads, config.head_size
    queries = weights[f"{name}.qkv.weight"].reshape(count, -1, size, config.width)
    outputs = weights[f"{name}.output.weight"].reshape(config.width, count, -1, size)
    stored = weights[f"{name}.kv.weight"].reshape(2, count, size, config.width)
    return queries, *stored, np.moveaxis(outputs, 0, -1)


def _main_axes(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances along a matrix's main axes, largest first, and the axes as rows."""
    variances, axes = np.linalg.eigh(moments)
    return variances[::-1].clip(0), axes.T[::-1]


def _normed(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-12)
