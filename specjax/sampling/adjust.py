"""Logits after the options that name tokens: bias, penalties and minimum length.

It keeps no state: each slot counts the tokens before it, so a rejected draft leaves no trace.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling.options import Options

Logits = Float[Array, "batch slots vocab"]


class History(NamedTuple):
    """What each row has committed."""

    tokens: Int[Array, "batch capacity"]
    prompt_lengths: Int[Array, " batch"]
    lengths: Int[Array, " batch"]


def adjust(
    logits: Logits,
    options: Options,
    history: History,
    drafts: Int[Array, "batch k"],
    slots: Int[Array, " slots"],
) -> Logits:
    """The logits of some slots of a round, where slot s follows the history and s drafts."""
    return adjust_after(logits, options, history, drafts[:, None], slots[None])


def adjust_after(
    logits: Logits,
    options: Options,
    history: History,
    paths: Int[Array, "batch slots_or_1 k"],
    depths: Int[Array, "batch_or_1 slots"],
) -> Logits:
    """The same where each slot follows a path of its own, as far as its depth."""
    logits = logits.astype(jnp.float32)
    written = (history.lengths - history.prompt_lengths)[:, None] + depths
    early = written < options.min_new_tokens[:, None]

    def adjusted() -> Logits:
        vocab = logits.shape[-1]
        bias = options.logit_bias
        biased = logits + _tally(bias.tokens, bias.values, vocab)[:, None]
        penalized = _penalize(biased, options, *_counts(history, paths, depths, vocab))
        stops = _tally(options.stop_tokens, jnp.ones(options.stop_tokens.shape), vocab) > 0
        return jnp.where(early[..., None] & stops[:, None], -jnp.inf, penalized)

    wanted = early.any(-1) | (options.logit_bias.tokens >= 0).any(-1)
    wanted |= (options.presence_penalty != 0) | (options.frequency_penalty != 0)
    return lax.cond((wanted | (options.repetition_penalty != 1)).any(), adjusted, lambda: logits)


def _penalize(
    logits: Logits, options: Options, prompted: Bool[Array, "batch 1 vocab"], counts: Logits
) -> Logits:
    """transformers' repetition penalty, and then OpenAI's two."""
    by_row = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
    repetition, presence, frequency = (x[:, None, None] for x in by_row)
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(prompted | (counts > 0), scaled, logits)
    return logits - counts * frequency - jnp.where(counts > 0, presence, 0)


def _counts(history: History, paths: Array, depths: Array, vocab: int) -> tuple[Array, Array]:
    """Which tokens the prompt has, and how often the output has each before each slot."""
    at = jnp.arange(history.tokens.shape[1])[None]
    in_prompt = at < history.prompt_lengths[:, None]
    prompted = _tally(history.tokens, in_prompt, vocab) > 0
    committed = _tally(history.tokens, ~in_prompt & (at < history.lengths[:, None]), vocab)
    before = jnp.arange(paths.shape[-1])[None, None] < depths[..., None]
    paths, before = jnp.broadcast_arrays(paths, before)
    drafted = _tally(paths, before, vocab)
    return prompted[:, None], committed[:, None] + drafted


def _tally(
    tokens: Int[Array, "*rows n"], amounts: Array, vocab: int
) -> Float[Array, "*rows vocab"]:
    """The sum of the amounts for each id. Negative ids count for nothing."""
    rows = jnp.indices(tokens.shape, sparse=True)[:-1]
    at = jnp.zeros((*tokens.shape[:-1], vocab), jnp.float32).at[*rows, tokens]
    return at.add(amounts.astype(jnp.float32), mode="drop", wrap_negative_indices=False)
