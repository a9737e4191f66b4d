"""DFlash, DSpark or DFlash2 as the drafter: one pass, and then a draw for each slot."""

from dataclasses import field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from specjax import ops
from specjax.draft.growth import Expansion, Level, TreeContext, grow
from specjax.draft.protocol import Context, FixedSteps, Proposal, Span
from specjax.draft.steps import from_the_end, one_by_one, starting
from specjax.draft.tree import Tree
from specjax.errors import ModelError
from specjax.models import Head, Pretrained
from specjax.models.checking import check_weights
from specjax.models.heads.dflash import Caches, DflashConfig, Logits, block_of
from specjax.models.modules import States
from specjax.models.shortlist import over_vocabulary
from specjax.ops import PADDING
from specjax.ops.pointwise import Fused
from specjax.pytrees import pytree

_MASK_FILE = "mask_embedding.pt"


class Slots(NamedTuple):
    """What the pass makes of each slot, before any draft is drawn."""

    states: States
    logits: Logits


@pytree
class BlockDrafter:
    """Its state is its layers' caches. The next committed tokens write over a block's entries."""

    head: Head
    embedding: ops.Weight
    output: ops.Weight
    """The output head. It and the embedding are the target's, unless the drafter has its own."""
    layers: tuple[int, ...] = field(metadata={"static": True})

    _accepts_row_views = True

    @classmethod
    def of(cls, head: Head, target: Pretrained) -> "BlockDrafter":
        check_weights(head.name, head.config, head.weights, None)
        if any((folder / _MASK_FILE).exists() for folder in head.description.folders):
            raise ModelError(f"{head.name} has a {_MASK_FILE}, which specjax cannot read.")
        weights, theirs = dict(head.weights), target.tensors()
        embedding = weights.pop("embedding.weight", theirs["embedding.weight"])
        output = weights.pop("head.weight", theirs[target.config.head_name])
        # The TPU's kernel takes no mask, so it could not show a row the later ones.
        attention = None if head.attention == "pallas" else head.attention
        head = replace(head, weights=weights, attention=attention)
        return cls(head, embedding, output, head.config.features_in(target.config))

    @property
    def _config(self) -> DflashConfig:
        assert isinstance(self.head.config, DflashConfig)
        return self.head.config

    @property
    def _drafts_at_once(self) -> int:
        return self._config.drafts

    def init(self, batch: int, capacity: int) -> PyTree:
        """A block is always whole, even near a row's end, since each row of it affects them all."""
        return self.head.init_cache(batch, capacity + self._config.block_size)

    def prefill(self, state: Caches, span: Span) -> Caches:
        return self.head.placement.map_rows(_read, self.head, state, span)

    commit = prefill

    def propose(self, state: Caches, context: Context) -> tuple[Proposal, Caches]:
        """The policy is asked about the pass alone, since the later slots cost next to nothing."""
        drafting, count = starting(context), min(context.num_draft, self._config.drafts)
        slots, state = self._pass_if_wanted(state, context, drafting, count)

        def predict(_: PyTree, tokens: Array, positions: Array, drafting: Array) -> PyTree:
            slot = (positions - context.lengths + 1)[0]
            given = slots, slot, tokens[:, None], drafting[:, None], context.vocab_size
            return jax.tree.map(lambda x: x[:, 0], self._slot_after(*given))

        limits = jnp.where(drafting, jnp.minimum(context.limits, count), 0)
        context = context._replace(limits=limits, worth=lambda confidence, slot, able: able)
        unknown = jnp.zeros(len(limits), jnp.float32) if self._config.confidence else None
        return one_by_one(context, predict, unknown, confidence_in=lambda x: x)[0], state

    def _propose_tree(self, state: Caches, context: TreeContext) -> tuple[Tree, Caches]:
        """All nodes of a depth share a row of the pass. The Markov head reads each one's token."""
        chain, count = context.chain, min(context.chain.num_draft, self._config.drafts)
        slots, state = self._pass(state, chain, chain.limits > 0, count)

        def expand(carry: tuple[()], level: Level) -> Expansion:
            tokens = level.own(level.tree.tokens(level.newest))
            logits, _ = self._slot_after(slots, level.depth, tokens, level.live, chain.vocab_size)
            return Expansion(logits, carry)

        chain = chain._replace(limits=jnp.minimum(chain.limits, count))
        return grow(context._replace(chain=chain), expand, ())[0], state

    def _slot_after(
        self, slots: Slots, slot: Array, previous: Array, live: Array, vocab_size: int
    ) -> tuple[Logits, Array | None]:
        """One slot's logits and confidence, after each of some `previous` tokens of a row."""
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, slot, 1, 1), slots)
        own = jax.tree.map(lambda x: x.repeat(previous.shape[1], 1), own)
        logits, confidence = self.head.placement.map_rows(_after, self.head, previous, own, live)
        if self._config.draft_vocab < self._config.vocab_size:
            logits = over_vocabulary(logits, self.head.tokens, vocab_size)
        return logits, confidence

    def _pass_if_wanted(
        self, caches: Caches, context: Context, drafting: Bool[Array, " batch"], count: int
    ) -> tuple[Slots, Caches]:
        """Off a GPU it is a loop of one turn or none, since `lax.cond` would copy the caches."""

        def turn(loop: PyTree) -> PyTree:
            drafting, _, caches = loop
            return drafting & False, *self._pass(caches, context, drafting, count)

        if isinstance(context, FixedSteps):
            return self._pass(caches, context, drafting, count)
        sizes = self._config.width, self._config.draft_vocab
        blank = Slots(*(jnp.zeros((len(drafting), count, size), jnp.float32) for size in sizes))
        return lax.while_loop(lambda loop: loop[0].any(), turn, (drafting, blank, caches))[1:]

    def _pass(
        self, caches: Caches, context: Context, drafting: Bool[Array, " batch"], count: int
    ) -> tuple[Slots, Caches]:
        """On a mesh, the compiler shares out the products with the target's two matrices."""
        config, at = self._config, jnp.where(drafting, context.lengths - 1, PADDING)
        block = block_of(config, from_the_end(context, 1), at)
        given = ops.take_rows(self.embedding, block.tokens), block.positions, caches
        states, caches = self.head.placement.map_rows(_draft, self.head, *given)
        states, live = states[:, -config.drafts :][:, :count], block.positions[:, :count] < PADDING
        logits = ops.linear(states, self.output, live, Fused(gain=config.logit_scale))
        logits = ops.soft_cap(logits, config.logit_cap)[..., : config.draft_vocab]
        missing = (0, 0), (0, 0), (0, config.draft_vocab - logits.shape[-1])  # a target's padding
        return Slots(states, jnp.pad(logits, missing, constant_values=-jnp.inf)), caches


def _read(head: Head, caches: Caches, span: Span) -> Caches:
    return head.config.network(head.weights).read(span.hidden, span.positions, caches)


def _draft(head: Head, embedded: States, positions: Array, caches: Caches) -> tuple[States, Caches]:
    return head.config.network(head.weights)(embedded, positions, caches)


def _after(
    head: Head, previous: Array, slot: Slots, live: Array
) -> tuple[Logits, Float[Array, "batch n"] | None]:
    """One slot's logits, and its confidence if the drafter has a head for that."""
    network = head.config.network(head.weights)
    logits = network.after(previous, *slot, live)
    if not network.config.confidence:
        return logits, None
    markov = network.predecessors.take(previous) if network.config.markov_rank else None
    return logits, jax.nn.sigmoid(network.log_odds(slot.states, markov))
