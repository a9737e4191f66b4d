"""Writing responses with the batched decoder, and scoring text in one pass of the target.

Unless the target is greedy, a token of the text that is not among its top ones takes the last place
of those. With its probability, acceptance can be measured without bias.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from specjax.distill.data.recording import Recorder, recorded
from specjax.distill.data.shard import Sample, Scores
from specjax.distill.settings import Settings
from specjax.errors import NumericalError
from specjax.generation import Completion, PerPrompt
from specjax.generation.api import checked_job
from specjax.generation.reading import read_texts
from specjax.models import Model, Pretrained
from specjax.ops import Block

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
    """Has a model answer the prompts.

    With `top_logprobs`, the passes that write also score. With a `Recorder` as the draft, they also
    give the hidden states.
    """
    options |= options_for(prompts, settings)
    job, samples = checked_job(model, prompts, settings.writing_batch_size, options), {}
    for index, piece in job.run():
        if out := piece.completion:
            text = np.concatenate([prompts[index], out.tokens]).astype(np.int32)
            scores = _scores_of_completion(out, settings.temperature) if out.top_logprobs else None
            state = job.state if isinstance(options.get("draft"), Recorder) else None
            samples[index] = Sample(
                text, len(prompts[index]), scores, state and recorded(state, text)
            )
    return [samples[index] for index in range(len(prompts))]


def score(
    target: Pretrained, samples: Sequence[Sample], settings: Settings, layers: Layers = ()
) -> list[Sample]:
    """The samples with the target's scores and states of `layers`. One pass adds what they lack."""
    result, most = list(samples), min(settings.top, target.vocab_size)
    lacks = [(most * (s.scores is None), layers * (s.features is None)) for s in samples]
    for top, states in sorted(set(lacks) - {(0, ())}):
        places = [i for i, lack in enumerate(lacks) if lack == (top, states)]
        read = functools.partial(_score_chunk, top, settings.temperature, states)
        texts = [samples[i].tokens[:-1] for i in places]
        following = [samples[i].tokens[1:] for i in places]
        found = read_texts(
            target, read, texts, following, settings.batch_size, settings.sequence_length
        )
        for i, (scores, features) in zip(places, found, strict=True):
            result[i] = _completed(samples[i], scores, features)
    return result


def _completed(sample: Sample, scores: PyTree, features: np.ndarray | None) -> Sample:
    if scores is not None:
        logprobs, ids = (x[sample.start - 1 :] for x in scores)
        if np.isnan(logprobs).any():
            raise NumericalError(
                "The target's logits were NaN or infinite. Try bfloat16 or float32."
            )
        sample = sample._replace(scores=_scores(ids, logprobs))
    return sample if features is None else sample._replace(features=features)


@jax.jit(static_argnames=("top", "temperature", "layers"), donate_argnames="cache")
def _score_chunk(
    top: int,
    temperature: float,
    layers: Layers,
    target: Pretrained,
    block: Block,
    cache: PyTree,
    following: Int[Array, "rows length"],
) -> tuple[tuple[PyTree, PyTree], PyTree]:
    """A chunk's top logprobs with their ids, and its hidden states. Either is None if unwanted."""
    logits, hidden, cache = target.read_block(block, cache, layers)
    features = jnp.stack(hidden, 2).astype(jnp.bfloat16) if layers else None
    if not top:
        return (None, features), cache
    every = jax.nn.log_softmax(logits / (temperature or 1))
    logprobs, ids = jax.lax.top_k(every, top)
    if not temperature:
        return ((jnp.where(jnp.isnan(logprobs), jnp.nan, 0), ids), features), cache
    written = following[..., None]
    is_replaced = (ids != written).all(-1, keepdims=True) & (jnp.arange(top) == top - 1)[None, None]
    ids = jnp.where(is_replaced, written, ids)
    return ((jnp.take_along_axis(every, ids, -1), ids), features), cache


def _scores_of_completion(out: Completion, temperature: float) -> Scores:
    ids = np.array([list(top) for top in out.top_logprobs])
    if not temperature:
        return _scores(ids, np.zeros(ids.shape))
    # The sampled token's two logprobs give the normaliser at this temperature.
    raw = np.array([list(top.values()) for top in out.top_logprobs])
    gaps = (raw - np.array(out.logprobs)[:, None]) / temperature
    written = np.array(out.tokens)
    is_rare = (ids != written[:, None]).all(1)
    ids[is_rare, -1], gaps[is_rare, -1] = written[is_rare], 0
    return _scores(ids, gaps + np.array(out.sampling_logprobs)[:, None])


def _scores(ids: np.ndarray, logprobs: np.ndarray) -> Scores:
    return Scores(ids.astype(np.int32), logprobs.clip(_IMPOSSIBLE, 0).astype(np.float32))
