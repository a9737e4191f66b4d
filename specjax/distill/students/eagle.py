"""An EAGLE-3 head as the student (Li et al., arXiv 2503.01840).

It trains on several slots at once, as in the paper's "training-time test": the first slot reads the
target's states, and each later one reads the states that the head made in the slot before.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax import ops
from specjax.distill.data.packing import Batch
from specjax.distill.objective import Labels, Objective, Sums, compare
from specjax.distill.settings import Settings
from specjax.distill.students.head import (
    HeadStudent,
    chance_verified,
    usual_vocab,
    vocabulary_tensors,
)
from specjax.distill.students.induction import add_induction
from specjax.distill.students.protocol import Parameters, Tensors, for_checkpoint
from specjax.errors import OptionError
from specjax.files import write_json
from specjax.models.config import HeadConfig, Rotary, RotaryTable
from specjax.models.families.eagle import SPECULATORS, speculators_fields
from specjax.models.heads import Head
from specjax.models.heads.eagle import EagleConfig, Network, States
from specjax.models.model import Description, Pretrained
from specjax.ops.pointwise import apply
from specjax.ops.unrolled import SlotSegments, delayed

_SLOT_DECAY = 0.8
"""The weight of a slot's loss over that of the one before, as in EAGLE-3."""
_COMMON_TOKENS = 4096
"""The embeddings that the copying circuit is fitted to. Tokenizers number common tokens first."""


class EagleStudent(HeadStudent):
    """It is exported in the format of the `speculators` package."""

    library = "speculators"
    usage = "load it with `speculators` or vLLM. It is an EAGLE-3 head."

    @staticmethod
    def defaults(given: Description | None) -> dict[str, object]:
        return {} if given else {"loss": "kl", "learning_rate": 1e-3}

    @staticmethod
    def design(target: Description, settings: Settings) -> Description:
        """A Llama layer of the target's sizes. vLLM needs three states from before the last."""
        if settings.head_layers not in (None, 1):
            raise OptionError("An EAGLE-3 head has one layer, so leave out head_layers.")
        theirs, depth = target.config, target.config.layers
        sizes = "vocab_size context_length width mlp_width heads kv_heads head_size epsilon"
        config = EagleConfig(
            **{name: getattr(theirs, name) for name in sizes.split()},
            layers=1,
            norm="rms",
            activation="swiglu",
            rotary=_plain(theirs.rotary),
            tied=False,
            draft_vocab=usual_vocab(target, settings),
            target_width=theirs.width,
            features=(0, depth // 2, depth - 1 if depth > 2 else depth),
            feature_norm="each",
            normed_residual=True,
            normed_output=True,
        )
        return Description("a new head", config, None, (), ())

    @staticmethod
    def new(design: Description, target: Pretrained, seed: int) -> Head:
        """Noise with a circuit that copies from the context, under the target's final norm."""
        config, rng, weights = design.config, np.random.default_rng(seed), {}
        assert isinstance(config, EagleConfig)
        for name, source in SPECULATORS.sources(config).items():
            shapes = list(source.parts.values())
            shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
            noise = rng.standard_normal(shape, np.float32) / np.sqrt(np.float32(shape[-1]))
            weights[name] = noise if len(shape) == 2 else np.ones(shape, np.float32)
        add_induction(weights, config, target.unpacked("embedding.weight")[:_COMMON_TOKENS], rng)
        weights["norm.weight"] = target.unpacked("norm.weight") * target.config.logit_scale
        weights["head.weight"] = target.unpacked(target.config.head_name)[: config.draft_vocab]
        return HeadStudent.holding(weights, design, target)

    @staticmethod
    def row_sums(objective: Objective, parameters: Parameters, batch: Batch) -> Sums:
        assert isinstance(objective.config, HeadConfig)
        weights = parameters.weights | (parameters.frozen or {})
        head = weights["head.weight"].astype(objective.dtype)
        network, slots = objective.config.network(weights), []
        labels, learns_head = (
            Labels.of(batch, parameters.shortlist),
            "head.weight" in parameters.weights,
        )
        reached = drafting = batch.response & (batch.positions > 0)
        for states in unroll(objective, network, weights["embedding.weight"], batch):
            states, masked = apply(network.output_norm, states), labels._replace(response=reached)
            slots.append(compare(objective, states, head, learns_head, masked))
            reached = reached & delayed(reached, 1)  # a round must begin within the response
        found = jax.tree.map(lambda *parts: jnp.stack(parts, -1), *slots)
        decay, tokens = _SLOT_DECAY ** jnp.arange(objective.unroll), batch.response.sum(1)
        verified = jax.vmap(chance_verified)(found.accepted, drafting)
        loss = jnp.full(len(tokens), found.loss @ decay / decay.sum() / len(tokens))
        return Sums(loss, tokens, (verified * found.alpha).sum(1), verified.sum(1))

    def export(self, folder: Path, parameters: Parameters) -> Tensors:
        config, dtype = self.description.config, self.draft.dtype
        assert isinstance(config, EagleConfig)
        fields = speculators_fields(config, self.target_architectures, self.settings.unroll)
        write_json(folder / "config.json", fields | {"dtype": dtype})
        weights = parameters.weights | (parameters.frozen or {})
        # `speculators` 0.9.0 leaves absent embeddings unset, and does not take the target's.
        tensors = for_checkpoint(weights, SPECULATORS, replace(config, own_embedding=True), dtype)
        return tensors | vocabulary_tensors(np.array(parameters.shortlist), config.vocab_size)


def _plain(rotary: Rotary | None) -> Rotary:
    """The target's rotary embedding, if a Llama layer's config can state it."""
    if rotary is None or isinstance(rotary, RotaryTable):
        return Rotary(rotary.theta if rotary else 10000.0)
    return rotary


def unroll(
    objective: Objective, network: Network, embedding: Array, batch: Batch
) -> Iterator[States]:
    """Yields, for each slot, the state at each token if the next one were drafted in that slot."""
    assert batch.features is not None
    config, embedded = objective.config, ops.take_rows(embedding, batch.tokens)
    states = network.mix(jnp.unstack(batch.features, axis=2), batch.segments >= 0)
    # A sequence's first token has no state before it, so nothing may see it.
    ids = jnp.where(batch.positions > 0, batch.segments, -1)
    cache = SlotSegments(ids, config.kv_heads, config.head_size, objective.dtype)
    call = jax.checkpoint(type(network).__call__) if objective.remat else type(network).__call__
    for _ in range(objective.unroll):
        states, cache = call(network, embedded, delayed(states, 1), batch.positions - 1, cache)
        yield states
