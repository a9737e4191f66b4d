"""One round: draft, score, judge, commit."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax import draft, verify
from specjax.decode.commit import commit, room
from specjax.decode.forced import with_forced, within
from specjax.decode.parts import check_options, check_target, run_target
from specjax.decode.state import Info, State
from specjax.draft.choice import Choice
from specjax.draft.protocol import Unrolled, Worth, always
from specjax.errors import OptionError
from specjax.mesh import by_rows, mesh_of
from specjax.models import Model
from specjax.ops import PADDING, peak
from specjax.placement import platform_of
from specjax.sampling import Keys, Options, adjust, distribution, permitted


def step(
    target: Model,
    drafter: Choice,
    verifier: verify.Verifier | str,
    options: Options,
    state: State,
) -> tuple[State, Info]:
    """Adds 1 to `num_draft + 1` tokens to each running row, with one pass of the target.

    Without a drafter this is plain decoding. Finished rows do not change. Under `jax.jit`, donate
    `state`, or each round copies the caches.
    """
    check_target(target)
    drafter, verifier = draft.drafter(drafter, target), verify.verifier(verifier)
    if drafter is not None and state.draft is None:
        raise OptionError("This state was made without a drafter. Give init the same one as step.")
    options = check_options(options).for_rows(len(state.lengths))
    unrolled = platform_of(target) == "gpu"
    proposal, state = propose(target, drafter, verifier, options, state, unrolled=unrolled)
    state, info, _ = settle(target, drafter, verifier, options, proposal, state)
    return state, info


def settle(
    target: Model,
    drafter: draft.Drafter | None,
    verifier: verify.Verifier,
    options: Options,
    proposal: draft.Proposal,
    state: State,
) -> tuple[State, Info, verify.Evidence]:
    """The rest of a round, once its drafts are made."""
    keys, proposal = Keys(state.keys, state.lengths), _usable(proposal)
    with jax.named_scope("score"):
        tokens, positions = _block(state, proposal)
        raw, hidden, cache = run_target(target, drafter, tokens, positions, state.cache)
    with jax.named_scope("verify"):
        slots = jnp.arange(tokens.shape[1], dtype=jnp.int32)
        logits = adjust(raw, options, state.history, proposal.tokens, slots)
        logits, sound = _screen(logits, positions)
        probs = distribution(logits, options)
        logits = logits if verifier.exact else permitted(logits, probs, options)
        drafts = proposal.tokens, proposal.counts, proposal.probs
        evidence = verify.Evidence(*drafts, probs, logits, options.temperature == 0)
        verdict = jax.vmap(lambda *row: verifier(*row))(keys, evidence)
        emitted = jax.vmap(verifier.emitted)(evidence) if hasattr(verifier, "emitted") else None
    with jax.named_scope("commit"):
        state = state._replace(cache=cache)
        state, info = commit(state, options, evidence, verdict, raw, sound, emitted)
        if drafter is not None:
            kept = jnp.where(positions < state.lengths[:, None] - 1, positions, PADDING)
            span = draft.Span(tokens, kept, hidden)
            state = state._replace(draft=drafter.commit(state.draft, span))
    return by_rows(mesh_of(target), state), info, evidence


@jax.named_scope("draft")
def propose(
    target: Model,
    drafter: draft.Drafter | None,
    verifier: verify.Verifier,
    options: Options,
    state: State,
    worth: Worth = always,
    unrolled: bool = False,
) -> tuple[draft.Proposal, State]:
    """Asks the drafter for as many drafts as each row has room for."""
    batch, vocab, k = len(state.lengths), target.vocab_size, options.num_draft
    if drafter is None or k == 0:
        tokens, counts = jnp.zeros((batch, 0), jnp.int32), jnp.zeros(batch, jnp.int32)
        return draft.Proposal(tokens, jnp.zeros((batch, 0, vocab)), counts), state
    keys = Keys(state.keys, state.lengths)

    def allowed(logits: Array, drafts: Array, slot: Array) -> Array:
        missing = max(0, vocab - logits.shape[-1])
        logits = jnp.pad(logits[:, :vocab], ((0, 0), (0, missing)), constant_values=-jnp.inf)
        return logits if state.grammar is None else within(state.grammar, logits, drafts, slot)

    def sample(logits: Array, drafts: Array, slot: Array) -> tuple[Array, Array]:
        logits, history = allowed(logits, drafts, slot), state.history._replace(grammar=None)
        logits = adjust(logits[:, None], options, history, drafts, jnp.asarray(slot)[None])
        probs = distribution(logits, options)[:, 0]
        return jax.vmap(verifier.draw, (0, None, 0))(keys, slot, probs), probs

    limits = jnp.clip(room(state, options) - 1, 0, k)
    kind = Unrolled if unrolled else draft.Context
    context = kind(state.tokens, state.lengths, limits, k, vocab, sample, worth, allowed)
    proposal, draft_state = drafter.propose(state.draft, context)
    shapes = proposal.tokens.shape, proposal.probs.shape, proposal.counts.shape
    if shapes != ((batch, k), (batch, k, vocab), (batch,)):
        raise ValueError(f"{batch} rows of {k} drafts over {vocab} tokens cannot be {shapes}.")
    proposal = proposal._replace(counts=jnp.clip(proposal.counts, 0, limits))
    if state.grammar is not None:
        proposal = with_forced(proposal, state.grammar, limits)
    return proposal, state._replace(draft=draft_state)


def _usable(proposal: draft.Proposal) -> draft.Proposal:
    """Ends each draft at its count, or at a token that has no probability, such as after a NaN."""
    tokens, probs, counts = proposal.tokens, proposal.probs, proposal.counts
    slots = jnp.arange(tokens.shape[1])[None]
    chosen = jnp.take_along_axis(probs, tokens[..., None], -1, mode="fill", fill_value=0)[..., 0]
    sound = (tokens >= 0) & (chosen > 0) & jnp.isfinite(probs.sum(-1))
    live = jnp.cumprod(sound & (slots < counts[:, None]), -1).astype(bool)
    return draft.Proposal(
        jnp.where(live, tokens, 0).astype(jnp.int32),
        jnp.where(live[..., None], probs, 0).astype(jnp.float32),
        live.sum(-1, dtype=jnp.int32),
    )


def _block(state: State, proposal: draft.Proposal) -> tuple[Array, Array]:
    """What the target reads: each row's newest token and its drafts, and their positions."""
    newest = state.lengths[:, None] - 1
    last = jnp.take_along_axis(state.tokens, newest, 1, mode="clip")
    tokens = jnp.concatenate([last, proposal.tokens], 1)
    slots = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    live = (slots <= proposal.counts[:, None]) & ~state.done[:, None]
    return tokens, jnp.where(live, newest + slots, PADDING)


def _screen(
    logits: Float[Array, "batch slots vocab"], positions: Int[Array, "batch slots"]
) -> tuple[Float[Array, "batch slots vocab"], Bool[Array, "batch slots"]]:
    """Marks the slots that hold a distribution, and gives the verifier harmless ones elsewhere."""
    logits = logits.astype(jnp.float32)
    sound = jnp.isfinite(peak(logits)) & (positions < PADDING)
    return jnp.where(sound[..., None], logits, 0), sound
