"""A head on packed rows, for several slots: each learns from the states that the last one made."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax import ops
from specjax.distill.data.packing import Batch
from specjax.distill.scoring import Objective, Sums, mark
from specjax.distill.student import Student
from specjax.models.heads.eagle import EagleConfig, Network, States
from specjax.ops.unrolled import Unrolled, delayed

_DECAY = 0.8
"""The weight of a slot's loss over that of the one before, as in EAGLE-3."""


def head_sums(objective: Objective, student: Student, batch: Batch) -> Sums:
    assert isinstance(objective.config, EagleConfig)
    weights = student.weights | (student.frozen or {})
    weights["head.weight"] = weights["head.weight"].astype(objective.dtype)
    network, marks = Network(objective.config, weights), []
    reached = drafting = batch.response & (batch.positions > 0)
    for states in unroll(objective, network, weights["embedding.weight"], batch):
        scored = batch._replace(response=reached)
        marks.append(mark(objective, network.logits, states, student.shortlist, scored))
        reached = reached & delayed(reached, 1)
    loss, alpha, drafted = (jnp.stack(parts, -1) for parts in zip(*marks, strict=True))
    decay = _DECAY ** jnp.arange(objective.unroll)
    judged = jax.vmap(_judged)(lax.stop_gradient(drafted), drafting)
    loss = loss.sum(1) @ decay / decay.sum()
    return Sums(loss, batch.response.sum(1), (judged * alpha).sum(1), judged.sum(1))


def unroll(
    objective: Objective, network: Network, embedding: Any, batch: Batch
) -> Iterator[States]:
    """For each slot, the state at each token if its successor were drafted in that slot."""
    assert batch.features is not None
    config, embedded = objective.config, ops.take_rows(embedding, batch.tokens)
    states = network.mix(jnp.unstack(batch.features, axis=2), batch.segments >= 0)
    # A sequence's first token has no state before it, so nothing may see it.
    ids = jnp.where(batch.positions > 0, batch.segments, -1)
    cache = Unrolled(ids, config.kv_heads, config.head_size, objective.dtype)
    call = jax.checkpoint(Network.__call__) if objective.remat else Network.__call__
    for _ in range(objective.unroll):
        states, cache = call(network, embedded, delayed(states, 1), batch.positions - 1, cache)
        yield states


def _judged(
    drafted: Float[Array, "length slots"], response: Bool[Array, " length"]
) -> Float[Array, "length slots"]:
    """The chance that the decoder, under `rejection`, meets each token in each slot.

    Rounds begin after a miss, where the text is harder, so a plain mean would not be its figure.
    """
    start = jax.nn.one_hot(0, drafted.shape[1])

    def advance(here: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = here * token[0]  # after the last slot's, the target adds a token of its own
        after = jnp.concatenate([1 - kept.sum(keepdims=True), kept[:-1]])
        return jnp.where(token[1], after, start), here * token[1]

    return lax.scan(advance, start, (drafted, response))[1]
