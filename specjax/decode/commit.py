"""The one place where a row grows, and where it ends."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.state import Counts, Info, State, Status
from specjax.ops import PADDING
from specjax.sampling import Options
from specjax.verify import Evidence, Verdict


def room(state: State, options: Options) -> Int[Array, " batch"]:
    """How many more tokens each row may take."""
    budget = options.max_new_tokens - (state.lengths - state.prompt_lengths)
    space = state.tokens.shape[1] - state.lengths
    return jnp.where(state.done, 0, jnp.minimum(budget, space).clip(0))


def commit(
    state: State,
    options: Options,
    evidence: Evidence,
    verdict: Verdict,
    raw_logits: Float[Array, "batch slots vocab"],
    sound: Bool[Array, "batch slots"],
    emitted: Float[Array, "batch slots vocab"] | None,
) -> tuple[State, Info]:
    """Appends the accepted drafts and the next token, as far as an end token or the row's room.

    `emitted` is what the tokens were drawn from, if that is not the target's distribution.
    """
    slots = jnp.arange(sound.shape[1], dtype=jnp.int32)[None]
    accepted = jnp.clip(verdict.num_accepted, 0, evidence.num_drafted).astype(jnp.int32)
    drafts = jnp.pad(evidence.draft_tokens, ((0, 0), (0, 1)))
    tokens = jnp.where(slots < accepted[:, None], drafts, verdict.next_token[:, None])
    tokens = tokens.astype(jnp.int32)

    stops, space = _is_stop(tokens, options), room(state, options)
    wanted = jnp.minimum(jnp.minimum(accepted, _leading(~stops)) + 1, space)
    committed = jnp.minimum(wanted, _leading(sound))
    kept = slots < committed[:, None]
    endings = {
        Status.INVALID: committed < wanted,
        Status.STOP: (stops & kept).any(-1),
        Status.LENGTH: committed == space,
    }
    status = jnp.select(list(endings.values()), [int(s) for s in endings], int(Status.RUNNING))

    def append(buffer: Array, values: Array) -> Array:
        at = jnp.where(kept, state.lengths[:, None] + slots, PADDING)
        return buffer.at[jnp.arange(len(at))[:, None], at].set(values, mode="drop")

    logits, top = raw_logits.astype(jnp.float32), state.top_tokens.shape[-1]
    normalizer = jax.nn.logsumexp(logits, -1)
    if top:
        top_logits, top_tokens = jax.lax.top_k(logits, top)
        state = state._replace(
            top_tokens=append(state.top_tokens, top_tokens),
            top_logprobs=append(state.top_logprobs, top_logits - normalizer[..., None]),
        )
    counts, drawn_from = _count(options, evidence, accepted, committed), evidence.target_probs
    if emitted is not None:
        distances = jnp.abs(emitted - drawn_from).sum(-1) / 2
        counts, drawn_from = counts._replace(distance=distances.sum(-1, where=kept)), emitted
    if (grammar := state.grammar) is not None:
        reached = grammar.path(tokens, committed[:, None])[:, 0]
        state = state._replace(grammar=grammar._replace(state=reached))
    state = state._replace(
        tokens=append(state.tokens, tokens),
        lengths=state.lengths + committed,
        logprobs=append(state.logprobs, _pick(logits, tokens) - normalizer),
        sampling_logprobs=append(state.sampling_logprobs, jnp.log(_pick(drawn_from, tokens))),
        status=jnp.where(state.done, state.status, status).astype(jnp.int32),
        counts=jax.tree.map(jnp.add, state.counts, counts),
    )
    return state, Info(jnp.where(kept, tokens, 0), committed, counts)


def _count(options: Options, evidence: Evidence, accepted: Array, committed: Array) -> Counts:
    drafted = jnp.minimum(
        evidence.num_drafted, _leading(~_is_stop(evidence.draft_tokens, options)) + 1
    )
    judged = jnp.minimum(drafted, committed)
    overlaps = evidence.overlaps
    slots = jnp.arange(overlaps.shape[1])[None]
    return Counts(
        rounds=(committed > 0).astype(jnp.int32),
        drafted=drafted,
        accepted=jnp.minimum(accepted, committed),
        judged=judged,
        overlap=jnp.where(slots < judged[:, None], overlaps, 0).sum(-1),
        distance=jnp.zeros(len(committed), jnp.float32),
    )


def _is_stop(tokens: Array, options: Options) -> Array:
    return (tokens[..., None] == options.stop_tokens[:, None]).any(-1)


def _leading(flags: Array) -> Array:
    """How many flags are true before the first false one."""
    return jnp.cumprod(flags, -1).sum(-1, dtype=jnp.int32)


def _pick(values: Array, tokens: Array) -> Array:
    return jnp.take_along_axis(values, tokens[..., None], -1)[..., 0]
