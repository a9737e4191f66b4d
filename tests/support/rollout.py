"""Decoding through the public `init` and `step`, as a user's own program would."""

from dataclasses import replace

import jax
import jax.numpy as jnp

import specjax


@jax.jit(static_argnames="capacity")
def rollout(key, target, draft, verifier, options, tokens, lengths, capacity, **seams):
    state = specjax.init(key, target, draft, tokens, lengths, options, capacity=capacity, **seams)
    return jax.lax.while_loop(
        lambda state: ~state.done.all(),
        lambda state: specjax.step(target, draft, verifier, options, state)[0],
        state,
    )


def repeated(prompt, rows):
    return jnp.tile(jnp.array(prompt), (rows, 1)), jnp.full(rows, len(prompt))


def with_context(model, length):
    config = replace(model.config, context_length=length)
    return replace(model, description=replace(model.description, config=config))


def logits_of(model, tokens):
    """The model's logits after each token, from one pass."""
    tokens = jnp.asarray(tokens)[None]
    return _pass(model, tokens, jnp.arange(tokens.shape[1])[None])[0]


@jax.jit
def _pass(model, tokens, positions):
    return model(tokens, positions, model.init_cache(1, tokens.shape[1]))[0]
