"""Writing responses with the batched decoder, and scoring text in one pass of the target."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from specjax.decode.prefill import CHUNK
from specjax.distill.data.shard import Sample, Scores
from specjax.distill.settings import Settings
from specjax.errors import NumericalError
from specjax.generation import Completion, PerPrompt, generate_batch
from specjax.models import Model, Pretrained
from specjax.ops import PADDING, Block

Layers = tuple[int, ...]

_IMPOSSIBLE = -100.0
"""The least logprob that is stored. It stands for zero, yet keeps the reverse KL finite."""


def options_for(prompts: Sequence[np.ndarray], settings: Settings) -> dict[str, Any]:
    """The options of `generate` for completions that fit in a training row."""
    budgets = [min(settings.max_new_tokens, settings.sequence_length - len(p)) for p in prompts]
    return {"temperature": settings.temperature, "max_new_tokens": PerPrompt(budgets)}


def respond(
    model: Model, prompts: Sequence[np.ndarray], settings: Settings, **options: Any
) -> list[Sample]:
    """Has a model answer the prompts. With `top_logprobs`, the passes that write also score."""
    options |= options_for(prompts, settings)
    completions = generate_batch(model, prompts, batch_size=settings.writing_batch_size, **options)
    return [
        Sample(
            np.concatenate([prompt, out.tokens]).astype(np.int32),
            len(prompt),
            _scores_of_completion(out, settings.temperature) if out.top_logprobs else None,
        )
        for prompt, out in zip(prompts, completions, strict=True)
    ]


def score(target: Pretrained, sample: Sample, settings: Settings, layers: Layers = ()) -> Sample:
    """The sample with the target's scores and states of `layers`. One pass adds what it lacks."""
    top = min(settings.top, target.vocab_size) if sample.scores is None else 0
    layers = layers if sample.features is None else ()
    if not top and not layers:
        return sample
    count = len(sample.tokens) - 1
    padding = 0, -count % CHUNK
    tokens = np.pad(sample.tokens[:-1], padding).reshape(-1, 1, CHUNK)
    positions = np.pad(np.arange(count), padding, constant_values=PADDING).reshape(tokens.shape)
    cache, parts = target.init_cache(1, settings.sequence_length), []
    for block in itertools.starmap(Block, zip(tokens, positions, strict=True)):
        part, cache = _score_chunk(target, block, cache, top, settings.temperature, layers)
        parts.append(part)
    scores, features = jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)
    if top:
        logprobs, ids = (x[sample.start - 1 :] for x in scores)
        if np.isnan(logprobs).any():
            raise NumericalError(
                "The target's logits were NaN or infinite. Try bfloat16 or float32."
            )
        sample = sample._replace(scores=_scores(ids, logprobs))
    return sample._replace(features=features) if layers else sample


@jax.jit(static_argnames=("top", "temperature", "layers"), donate_argnames="cache")
def _score_chunk(
    target: Pretrained, block: Block, cache: PyTree, top: int, temperature: float, layers: Layers
) -> tuple[tuple[PyTree, PyTree], PyTree]:
    """A chunk's top logprobs with their ids, and its hidden states. Either is None if unwanted."""
    logits, hidden, cache = target.read_block(block, cache, layers)
    features = jnp.stack(hidden, 2)[0].astype(jnp.bfloat16) if layers else None
    if not top:
        return (None, features), cache
    logprobs, ids = jax.lax.top_k(jax.nn.log_softmax(logits[0] / (temperature or 1)), top)
    certain = jnp.where(jnp.isnan(logprobs), jnp.nan, 0)
    return ((logprobs if temperature else certain, ids), features), cache


def _scores_of_completion(out: Completion, temperature: float) -> Scores:
    ids = np.array([list(top) for top in out.top_logprobs])
    if not temperature:
        return _scores(ids, np.zeros(ids.shape))
    # The sampled token's two logprobs give the normaliser at this temperature.
    raw = np.array([list(top.values()) for top in out.top_logprobs])
    gaps = (raw - np.array(out.logprobs)[:, None]) / temperature
    return _scores(ids, gaps + np.array(out.sampling_logprobs)[:, None])


def _scores(ids: np.ndarray, logprobs: np.ndarray) -> Scores:
    return Scores(ids.astype(np.int32), logprobs.clip(_IMPOSSIBLE, 0).astype(np.float32))
