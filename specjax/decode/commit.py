"""The last stage of a round, and the one place where a row grows or ends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.decode.drafting import Drafts, Path, room
from specjax.decode.inputs import RoundInputs
from specjax.decode.scoring import Judgement, Scores
from specjax.decode.state import Counts, Info, State, Status, constraint_of, rows_of
from specjax.draft import Span
from specjax.ops import PADDING
from specjax.policies import Outcome
from specjax.pytrees import check_same_shapes
from specjax.sampling import Options

Tokens = Int[Array, "batch slots"]


@jax.named_scope("commit")
def commit(
    inputs: RoundInputs, drafts: Drafts | Path, scores: Scores, judgement: Judgement, state: State
) -> tuple[State, Info]:
    """Appends the kept tokens, and brings the caches, the constraint and the policy up to them."""
    info, status = _decide(inputs.options, drafts, judgement, state)
    lengths, block = state.lengths + info.committed, scores.block
    # The newest token stays out of the caches, since it opens the next round.
    positions = jnp.where(block.positions < lengths[:, None] - 1, block.positions, PADDING)
    span, drafter = Span(block.tokens, positions, scores.output.hidden), inputs.drafter
    unverified = (0, 0), (0, inputs.options.num_draft - drafts.tokens.shape[1])
    overlaps = jnp.pad(judgement.overlaps, unverified)
    outcome = Outcome(drafts.counts, info.counts.accepted, info.committed, overlaps)
    policy = state.pace and drafts.teach(state.pace, rows_of(state), outcome)
    state = _append(state, info, scores, judgement)._replace(
        lengths=lengths,
        status=status,
        counts=jax.tree.map(jnp.add, state.counts, info.counts),
        cache=inputs.target.commit_block(scores.output.cache, block._replace(positions=positions)),
        draft=state.draft if drafter is None else drafter.commit(state.draft, span),
        pace=check_same_shapes(state.pace, policy, "The draft policy's update"),
        grammar=constraint_of(state).advance(info.tokens, info.committed),
    )
    return inputs.target.placement.by_rows(state), info


def _decide(
    options: Options, drafts: Drafts | Path, judgement: Judgement, state: State
) -> tuple[Info, Array]:
    """The accepted drafts and the next token, up to an end token or the room; and the status."""
    verdict = judgement.verdict
    slots = jnp.arange(judgement.valid.shape[1], dtype=jnp.int32)[None]
    accepted = jnp.clip(verdict.num_accepted, 0, drafts.counts).astype(jnp.int32)
    padded = jnp.pad(drafts.tokens, ((0, 0), (0, 1)))
    tokens = jnp.where(slots < accepted[:, None], padded, verdict.next_token[:, None])

    def is_end(tokens: Tokens) -> Bool[Array, "batch slots"]:
        stops = (tokens[..., None] == options.stop_tokens[:, None]).any(-1)
        return stops | constraint_of(state).is_end(tokens)

    ends, space = is_end(tokens), room(state, options)
    wanted = jnp.minimum(jnp.minimum(accepted, _leading(~ends)) + 1, space)
    committed = jnp.minimum(wanted, _leading(judgement.valid))
    kept = slots < committed[:, None]
    endings = {
        int(Status.INVALID): committed < wanted,
        int(Status.STOP): (ends & kept).any(-1),
        int(Status.LENGTH): committed == space,
    }
    status = jnp.select(list(endings.values()), list(endings), int(Status.RUNNING))
    drafted = jnp.minimum(drafts.counts, _leading(~is_end(drafts.tokens)) + 1)
    judged = jnp.minimum(drafted, committed)
    counts = Counts(
        rounds=(committed > 0).astype(jnp.int32),
        drafted=drafted + drafts.off_the_path,
        accepted=jnp.minimum(accepted, committed),
        judged=judged,
        overlap=jnp.where(slots[:, :-1] < judged[:, None], judgement.overlaps, 0).sum(-1),
        distance=jnp.zeros(len(committed), jnp.float32),
    )
    if judgement.emitted is not None:
        distances = jnp.abs(judgement.emitted - judgement.probs).sum(-1) / 2
        counts = counts._replace(distance=distances.sum(-1, where=kept))
    info = Info(jnp.where(kept, tokens, 0).astype(jnp.int32), committed, counts)
    return info, jnp.where(state.done, state.status, status).astype(jnp.int32)


def _append(state: State, info: Info, scores: Scores, judgement: Judgement) -> State:
    """Writes the new tokens and their logprobs after each row's end."""
    slots = jnp.arange(info.tokens.shape[1], dtype=jnp.int32)[None]
    at = jnp.where(slots < info.committed[:, None], state.lengths[:, None] + slots, PADDING)

    def append(buffer: Array, values: Array) -> Array:
        return buffer.at[jnp.arange(len(at))[:, None], at].set(values, mode="drop")

    def of_tokens(values: Array) -> Array:
        return jnp.take_along_axis(values, info.tokens[..., None], -1)[..., 0]

    logits, emitted = scores.output.logits.astype(jnp.float32), judgement.emitted
    drawn_from = judgement.probs if emitted is None else emitted
    normalizer = jax.nn.logsumexp(logits, -1)
    if top := state.top_tokens.shape[-1]:
        top_logits, top_tokens = jax.lax.top_k(logits, top)
        state = state._replace(
            top_tokens=append(state.top_tokens, top_tokens),
            top_logprobs=append(state.top_logprobs, top_logits - normalizer[..., None]),
        )
    return state._replace(
        tokens=append(state.tokens, info.tokens),
        logprobs=append(state.logprobs, of_tokens(logits) - normalizer),
        sampling_logprobs=append(state.sampling_logprobs, jnp.log(of_tokens(drawn_from))),
    )


def _leading(flags: Bool[Array, "batch slots"]) -> Int[Array, " batch"]:
    """How many flags are true before the first false one."""
    return jnp.cumprod(flags, -1).sum(-1, dtype=jnp.int32)
