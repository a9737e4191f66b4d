"""A target's MTP layer as the drafter."""

from dataclasses import replace

from jaxtyping import Array

from specjax import ops
from specjax.draft.eagle import EagleDrafter
from specjax.models import Head, Pretrained
from specjax.models.checking import check_weights
from specjax.ops.pointwise import Fused
from specjax.pytrees import pytree


@pytree
class MtpDrafter(EagleDrafter):
    """It drafts as a head does, through the target's own output head."""

    output: ops.Weight

    @classmethod
    def of(cls, head: Head, target: Pretrained) -> "MtpDrafter":
        check_weights(head.name, head.config, head.weights, None)
        theirs = target.tensors()
        head = replace(head, weights=head.weights | {"target_norm.weight": theirs["norm.weight"]})
        layers = head.config.features_in(target.config)
        return cls(head, theirs["embedding.weight"], layers, theirs[target.config.head_name])

    def _logits(self, states: Array, live: Array, vocab_size: int) -> Array:
        """On a mesh, the compiler shares this product out as the target's head is."""
        return ops.linear(states, self.output, live, Fused())[..., :vocab_size]
