"""How large a batch's arrays are, and whether they fit in memory."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from specjax.constraints import Constraint
from specjax.decode import State
from specjax.decode.loop import NewRow
from specjax.decode.prefill import empty_state
from specjax.draft import Drafter
from specjax.draft.protocol import accepts_row_views
from specjax.generation.capacity import roomy, top_bucket
from specjax.machine import free_memory, require_memory
from specjax.models import Target
from specjax.ops import sparse
from specjax.policies import DraftPolicy
from specjax.programs import program


@program(static=("batch", "capacity", "top"))
def empty_batch(
    target: Target, drafter: Drafter | None, like: NewRow, batch: int, capacity: int, top: int
) -> State:
    """Idle rows, with room for the policy and the constraint of rows like this one."""
    keys = jax.random.wrap_key_data(jnp.zeros((batch, 2), np.uint32), impl="threefry2x32")
    constraints = [like.constraint] * batch
    state = empty_state(keys, target, drafter, capacity, top, like.policy, constraints)
    return state if target.placement.mesh else sparse.zeros(state)  # its call cannot be sharded


@dataclass(frozen=True)
class Sizes:
    """All that decides the shapes of a batch's state, but for its policy."""

    target: Target
    drafter: Drafter | None
    batch: int
    capacity: int
    top_logprobs: int
    largest: Constraint | None
    shares: bool = True
    """Whether a row may go on from a prefix that its caches hold."""

    @property
    def top_width(self) -> int:
        return top_bucket(self.top_logprobs, self.target)

    def roomy_capacity(self) -> int:
        """Without views, each prompt is read into a row of its own, which is cleared and copied."""
        in_place = self.target.accepts_row_views and accepts_row_views(self.drafter)
        return roomy(self._shapes(), self.target) if in_place else self.capacity

    def blank_row(self, policy: DraftPolicy | None = None) -> NewRow:
        key, tokens, zero = np.zeros(2, np.uint32), np.zeros(self.capacity, np.int32), np.int32(0)
        filler = self.largest and self.largest.padded_like(self.largest)
        cached, flags = zero if self.shares else None, (np.False_, np.True_, np.True_)
        return NewRow(zero, key, tokens, zero, cached, policy, filler, *flags)

    def empty(self, like: NewRow) -> State:
        sizes = self.batch, self.capacity, self.top_width
        return empty_batch(self.target, self.drafter, like, *sizes)

    def require_room(self, taken_over: bool) -> bool:
        """Refuses a state that would not fit, and returns whether two of them would.

        If its caches are `taken_over` from an earlier state, its prompt is read straight into them.
        """
        placement = self.target.placement
        size = placement.bytes_per_device(self._shapes())
        row = size // math.ceil(self.batch / placement.ways("batch"))  # a prompt may take one more
        self._require(size if taken_over else size + row, "", "max_new_tokens")
        return 2 * size < min(placement.hosts.each(free_memory, placement.device))

    def require_room_beside(self, temporary_bytes: int) -> None:
        what = "reading prompts and decoding, beside "
        self._require(temporary_bytes, what, "max_new_tokens, num_draft, tree")

    def _shapes(self) -> State:
        sizes = self.batch, self.capacity, self.top_width
        return empty_batch.eval_shape(self.target, self.drafter, self.blank_row(), *sizes)

    def _require(self, size: int, what: str, causes: str) -> None:
        what += f"caches of {self.batch} x {self.capacity} tokens"
        causes += ", top_logprobs" if self.top_logprobs else ""
        placement, remedy = self.target.placement, f"Lower {causes} or batch_size."
        placement.hosts.each(require_memory, size, what, remedy, placement.device)
