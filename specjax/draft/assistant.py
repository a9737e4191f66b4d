"""Gemma 4's assistant as the drafter.

It attends to the keys and values of two of the target's layers. A drafter cannot see the target's
cache, so this one projects them again from those layers' inputs, and keeps them itself.
"""

from dataclasses import field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from specjax.draft.protocol import Context, Proposal, Span
from specjax.draft.steps import one_by_one
from specjax.errors import ModelError, OptionError
from specjax.models import Head, Pretrained
from specjax.models.checking import check_weights
from specjax.models.decoder import Layer
from specjax.models.heads.assistant import AssistantConfig
from specjax.models.modules import Linear, Norm
from specjax.ops import PADDING, Block, definition
from specjax.ops.caches import LayerCache
from specjax.ops.pointwise import Fused, apply
from specjax.pytrees import pytree


class AssistantState(NamedTuple):
    caches: dict[bool, LayerCache]
    """By whether their layer has a window."""
    position: Int[Array, " batch"]
    """That of the last token that the target read. The next two are of that token."""
    projections: dict[bool, Float[Array, "batch 1 features"]]
    hidden: Float[Array, "batch 1 width"]


@pytree
class AssistantDrafter:
    """Of the target's weights it uses the embedding, the final norm and two projections."""

    head: Head
    target: Pretrained
    cluster_of: Int[Array, " vocab"] | None
    layers: tuple[int, ...] = field(metadata={"static": True})

    _accepts_row_views = True

    @classmethod
    def of(cls, head: Head, target: Pretrained) -> "AssistantDrafter":
        config, theirs = head.config, target.config
        assert isinstance(config, AssistantConfig)
        if target.mesh is not None:
            raise OptionError(f"{head.name} is {config.title}, which cannot run on a mesh.")
        check_weights(head.name, config, head.weights, None)
        lenders = config.lenders(theirs)
        for layer in range(config.layers):
            lender = lenders.get(config.window(layer) is not None)
            if lender is None or _keys(config, layer) != _keys(theirs, lender):
                raise ModelError(
                    f"{head.name} cannot draft for {target.name}, which has no keys of the kind "
                    f"that its layer {layer} reads. Use the assistant of that model."
                )
        cluster_of = None
        if config.clusters:
            places = jnp.argsort(head.weights["token_ordering.weight"]).astype(jnp.int32)
            cluster_of = places // (config.vocab_size // config.clusters)
        return cls(head, target, cluster_of, config.features_in(theirs))

    @property
    def _config(self) -> AssistantConfig:
        assert isinstance(self.head.config, AssistantConfig)
        return self.head.config

    @property
    def _lenders(self) -> dict[bool, int]:
        return self._config.lenders(self.target.config)

    def init(self, batch: int, capacity: int) -> AssistantState:
        config, caches = self.target.config, self.target._decoding_cache(batch, capacity)
        sizes = {kind: config.of_layer(layer) for kind, layer in self._lenders.items()}
        return AssistantState(
            {kind: caches[layer] for kind, layer in self._lenders.items()},  # type: ignore[misc]
            jnp.full(batch, -1, jnp.int32),
            {k: jnp.zeros((batch, 1, 2 * x.kv_heads * x.head_size)) for k, x in sizes.items()},
            jnp.zeros((batch, 1, config.width), jnp.float32),
        )

    def prefill(self, state: AssistantState, span: Span) -> AssistantState:
        decoder, live = self.target.module(), span.positions < PADDING
        caches, projections, block = {}, {}, Block(span.tokens, span.positions)
        for (kind, index), x in zip(self._lenders.items(), span.hidden, strict=False):
            layer = decoder.layers[index]
            qkv, lent = layer.project(x, live)
            projections[kind] = lent.projections
            _, caches[kind] = layer.attend(qkv, block, state.caches[kind], lent)
        positions = jnp.where(live, span.positions, -1)

        def newest(old: Array, new: Array) -> Array:
            own = jnp.take_along_axis(new, positions.argmax(-1)[:, None, None], 1)
            return jnp.where(live.any(-1)[:, None, None], own, old).astype(old.dtype)

        return AssistantState(
            caches,
            jnp.where(live.any(-1), positions.max(-1), state.position).astype(jnp.int32),
            jax.tree.map(newest, state.projections, projections),
            newest(state.hidden, apply(decoder.norm.operation(decoder.config), span.hidden[-1])),
        )

    commit = prefill

    def propose(self, state: AssistantState, context: Context) -> tuple[Proposal, AssistantState]:
        """A row that has gone back to a shared prefix sits out one round."""
        config, weights, decoder = self._config, self.head.weights, self.target.module()

        def predict(carry: PyTree, tokens: Array, _: Array, drafting: Array) -> PyTree:
            (hidden, caches), live = carry, drafting[:, None]
            block = Block(tokens[:, None], jnp.where(drafting, state.position, PADDING)[:, None])
            x = jnp.concatenate([decoder.embed(block), hidden], -1)
            x, caches = Linear(weights, "pre_projection")(x, live, Fused()), dict(caches)
            for index in range(config.layers):
                kind = config.window(index) is not None
                lent = decoder.layers[self._lenders[kind]].lending(state.projections[kind])
                ahead = _OneAhead(caches[kind], lent.projections.shape[-1])
                x, ahead = Layer(config, weights, index).run(x, block, live, ahead, lent)[:2]
                caches[kind] = ahead.inner
            x = apply(Norm(weights, "norm").operation(config), x)
            hidden = Linear(weights, "post_projection")(x, live, Fused())
            return self._logits(x, live)[:, 0], (hidden, caches)

        is_current = (state.position == context.lengths - 2) & (state.position >= 0)
        context = context._replace(limits=jnp.where(is_current, context.limits, 0))
        drafts, (_, caches) = one_by_one(context, predict, (state.hidden, state.caches))
        return drafts, state._replace(caches=caches)

    def _logits(self, x: Array, live: Array) -> Array:
        logits = Linear(self.head.weights, "embedding")(x, live, Fused())
        if self.cluster_of is None:
            return logits
        scores = Linear(self.head.weights, "centroids")(x, live, Fused())
        is_chosen = (scores[..., None, :] > scores[..., None]).sum(
            -1
        ) < self._config.chosen_clusters
        return jnp.where(is_chosen[..., self.cluster_of], logits, -jnp.inf)


def _keys(config: PyTree, layer: int) -> tuple[object, ...]:
    own = config.of_layer(layer)
    return own.kv_heads, own.head_size, own.value_norm, own.epsilon, config.kind(layer)


@pytree
class _OneAhead(LayerCache):
    """A cache whose queries lie one position after their token, whose key is in it already."""

    inner: PyTree
    kv_width: int = field(metadata={"static": True})

    def attend(self, qkv: Array, block: Block, how: definition.Attention) -> tuple[Array, Self]:
        assert how.q_norm is not None
        size, cut = len(how.q_norm.scale), qkv.shape[-1] - self.kv_width
        queries = apply(how.q_norm, qkv[..., :cut].reshape(len(qkv), -1, 1, size))
        queries = definition.rotate(queries, jnp.ones_like(block.positions), how)
        qkv = jnp.concatenate([queries.reshape(len(qkv), 1, cut), qkv[..., cut:]], -1)
        attended, inner = self.inner.attend(qkv, block, how._replace(q_norm=None))
        return attended, replace(self, inner=inner)
