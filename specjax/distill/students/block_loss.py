"""The training pass of a block drafter, as in DSpark (arXiv 2607.05147).

One pass drafts the blocks of many anchors, which are drawn anew each time that a response is used.
The Markov head is given the text's own token before each draft.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from specjax import ops
from specjax.distill.data.packing import Batch
from specjax.distill.objective import Labels, Objective, compare
from specjax.distill.students.anchors import Blocks, Slots, at
from specjax.distill.students.head import chance_verified
from specjax.distill.students.protocol import Parameters
from specjax.models.heads.dflash import Caches, DflashConfig, Network
from specjax.ops.anchored import Anchored
from specjax.ops.linear import multiply
from specjax.ops.unrolled import delayed

_GAMMA = 4
"""Slot j's loss has the weight exp(-j / gamma). The value is that of DeepSpec's configs."""
_HELD_OUT_ANCHORS = 64
"""Measuring drafts a block at every token, so many at a time."""
WHITENING = "context.whitening"
"""The frozen matrices through which a new drafter's context is trained on the target's states."""
ROWS = "predecessors.rows"
"""Which row of a new Markov head each token has."""


class Judged(NamedTuple):
    """Some blocks' drafts against the target's scores."""

    loss: Float[Array, ""]
    weight: Float[Array, ""]
    """The loss is a weighted sum, and this is the sum of the weights."""
    alpha: Float[Array, "rows slots"]
    accepted: Float[Array, "rows slots"]


class Drafting(NamedTuple):
    """A drafter that has read packed rows, and can draft from any of their tokens."""

    objective: Objective
    parameters: Parameters
    batch: Batch
    network: Network
    caches: Caches

    @classmethod
    def of(cls, objective: Objective, parameters: Parameters, batch: Batch) -> "Drafting":
        assert batch.features is not None and parameters.frozen is not None
        assert isinstance(objective.config, DflashConfig)
        config, hidden = objective.config, jnp.unstack(batch.features, axis=2)
        if WHITENING in parameters.frozen:
            hidden = tuple(map(multiply, hidden, parameters.frozen[WHITENING]))
        sizes = config.kv_heads, config.head_size, objective.dtype
        empty = (Anchored(batch.segments, batch.positions, *sizes),) * config.layers
        network = config.network(parameters.weights | parameters.frozen)
        return cls(
            objective, parameters, batch, network, network.read(hidden, batch.positions, empty)
        )

    @property
    def config(self) -> DflashConfig:
        return self.network.config

    @property
    def frozen(self) -> Mapping[str, PyTree]:
        return self.parameters.frozen or {}

    def slots_of(self, blocks: Blocks) -> Slots:
        return Slots.of(self.config, blocks, self.batch, self.objective.unroll)

    def states(self, blocks: Blocks) -> Float[Array, "rows tokens width"]:
        block, anchors = blocks.inputs(self.config, self.batch), blocks.anchors[:, blocks.block]
        caches = tuple(replace(cache, anchors=anchors) for cache in self.caches)  # type: ignore[type-var]
        embedded = ops.take_rows(self.frozen["embedding.weight"], block.tokens)
        return self.network(embedded, block.positions, caches, self.objective.remat)[0]

    def judge(self, blocks: Blocks) -> Judged:
        """The confidence head's loss is its cross-entropy against each draft's sum(min(p, q))."""
        slots, network, kept = self.slots_of(blocks), self.network, self.parameters.shortlist
        states, head = self.states(blocks)[:, slots.tokens], self.frozen["head.weight"]
        weights = slots.counted * np.exp(-slots.slot / _GAMMA).astype(np.float32)[None]
        labels = jax.tree.map(lambda x: at(x, slots.places), Labels.of(self.batch, kept))
        labels, markov = labels._replace(response=slots.counted, weight=weights), None
        if self.config.markov_rank:
            previous = at(self.batch.tokens, slots.places)
            rows = self.frozen[ROWS][previous] if ROWS in self.frozen else previous
            markov = network.predecessors.take(rows)
            joined, successors = jnp.dstack([states, markov]), network.successors.value
            found = compare(self.objective, joined, successors, True, labels, beside=head)
        else:
            found = compare(self.objective, states, head, False, labels)
        loss = found.loss
        if self.config.confidence:
            odds = network.log_odds(states, markov)
            loss += (weights * optax.sigmoid_binary_cross_entropy(odds, found.alpha)).sum()
        return Judged(loss, weights.sum(), found.alpha, found.accepted)


def drawn_anchors(drafting: Drafting) -> tuple[Array, Array, Array]:
    """The mean loss; and by slot, the overlap and the drafts verified in a round at each anchor."""
    blocks = Blocks.drawn(drafting.config, drafting.batch, drafting.objective.anchors)
    found, slots = drafting.judge(blocks), drafting.slots_of(blocks)
    reached, by_slot = slots.reached(found.accepted), np.eye(drafting.objective.unroll)[slots.slot]
    return found.loss / found.weight.clip(1), (reached * found.alpha) @ by_slot, reached @ by_slot


def every_anchor(drafting: Drafting) -> tuple[Array, Array, Array]:
    """The same, with the rounds beginning where the decoder's would."""
    response, slots = drafting.batch.response, drafting.objective.unroll
    (rows, length), order = response.shape, jnp.argsort(~response, stable=True)
    size = min(_HELD_OUT_ANCHORS, length)
    spare = -length % size  # these anchors lie past the row's end, so they count for nothing
    groups = jnp.pad(order, ((0, 0), (0, spare)), constant_values=length).reshape(rows, -1, size)

    def add(i: Array, total: Judged) -> Judged:
        found = drafting.judge(Blocks.of(groups[:, i], [drafting.config.block_size] * size))
        where = jnp.arange(rows)[:, None], groups[:, i]
        alpha, accepted = (
            old.at[where].set(new.reshape(rows, size, slots), mode="drop")
            for old, new in zip(total[2:], found[2:], strict=True)
        )
        return Judged(total.loss + found.loss, total.weight + found.weight, alpha, accepted)

    def by_token(x: Array) -> Array:
        return jnp.stack([delayed(x[..., slot], slot) for slot in range(slots)], -1)

    zero, blank = jnp.float32(0), jnp.zeros((rows, length, slots), jnp.float32)
    count = (response.sum(1).max() + size - 1) // size
    total = jax.lax.fori_loop(0, count, add, Judged(zero, zero, blank, blank))
    verified = jax.vmap(chance_verified)(by_token(total.accepted), response)
    overlap = verified * by_token(total.alpha)
    return total.loss / total.weight.clip(1), overlap.sum(1), verified.sum(1)
