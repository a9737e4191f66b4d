from dataclasses import dataclass

import jax.numpy as jnp

from specjax.draft.model import ModelDrafter
from specjax.pytrees import register_distinct


@register_distinct
@dataclass(frozen=True)
class PeeksAtItsDraw(ModelDrafter):
    peeks: bool = True

    def propose(self, state, context):
        drafts, state = super().propose(state, context)
        own = jnp.take_along_axis(drafts.probs, drafts.tokens[..., None], -1)[..., 0]
        return drafts._replace(confidence=jnp.where(self.peeks, own, drafts.confidence)), state
