"""The first state: prompts read into both caches."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, Key, PyTree

from specjax import draft
from specjax.constraints import Constraint
from specjax.constraints.batch import Constrained, check_constraint
from specjax.decode.inputs import check_bias, check_options, check_tree
from specjax.decode.state import Counts, State, Status
from specjax.draft.choice import Choice
from specjax.draft.protocol import layers_of, rewinder
from specjax.errors import OptionError, PromptError
from specjax.machine import allocating, require_memory
from specjax.models import Model, Target, as_target
from specjax.ops import PADDING, Block
from specjax.policies import DraftPolicy
from specjax.programs import Program
from specjax.pytrees import check_pytrees
from specjax.sampling import Options
from specjax.sampling.values import check_whole

CHUNK = 128
"""Tokens of a prompt read in one pass. It bounds memory, and one program serves all lengths."""
_ACCELERATOR_CHUNK = 512
"""With fewer tokens in a pass, an accelerator would wait for its weights."""


def chunk_size(target: Target) -> int:
    return CHUNK if target.placement.platform == "cpu" else _ACCELERATOR_CHUNK


def init(
    keys: Key[Array, "*batch"],
    target: Model,
    drafter: Choice,
    tokens: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"],
    options: Options,
    *,
    capacity: int | None = None,
    policy: DraftPolicy | None = None,
    constraint: Constraint | Sequence[Constraint | None] | None = None,
) -> State:
    """Reads a batch of prompts, and returns the state that `step` starts from.

    The function is pure. Traced prompts cannot raise an error, so under `jax.jit` a row with a bad
    prompt starts as `Status.INVALID`.

    Args:
        keys: One random key for each row, or one key to split among them.
        target: A model from `load`, or any `Model`.
        drafter: Any value of `generate`'s `draft`. None decodes plainly.
        tokens: The prompts' ids, padded on the right to one width.
        lengths: The length of each prompt.
        options: Those that `step` will be given.
        capacity: The most tokens that a row can hold, prompt included. By default it is the
            prompts' width plus `options.max_new_tokens` and `options.tree`, so give it if the
            budget is traced.
        policy: Chooses how many drafts each round makes, up to `options.num_draft`. See `auto`. By
            default every round makes that many.
        constraint: Limits what may be written: one for all rows, or a list with one or None for
            each. See `constraint`.

    Returns:
        The state before any round.

    Raises:
        PromptError: If a prompt is empty, too long, or outside the vocabulary.
        OptionError: If another argument is of the wrong kind or out of range.
        ModelError: If the drafter does not suit the target, or the state would not fit in memory.

    Examples:
        >>> import jax, specjax
        >>> target, options = specjax.testing.toy_model(0), specjax.Options(max_new_tokens=8)
        >>> prompts, lengths = [[1, 2, 3], [2, 0, 0]], [3, 1]
        >>> state = specjax.init(jax.random.key(0), target, "lookup", prompts, lengths, options)
        >>> state.tokens.shape, state.lengths.tolist()
        ((2, 11), [3, 1])
    """
    model, drafter = as_target(target), draft.drafter(drafter, target)
    options = check_options(options).checked()
    capacity = _capacity(model, tokens, lengths, options, capacity)
    _check_values(model, tokens, lengths, capacity)
    check_bias(options, model.vocab_size)
    if not isinstance(policy, DraftPolicy | None):
        raise OptionError(f"policy must be a DraftPolicy, such as specjax.auto's, not {policy!r}.")
    check_pytrees(policy=policy)
    if options.tree:
        check_tree(model, policy=None if drafter is None else policy)
    tokens, lengths = jnp.asarray(tokens, jnp.int32)[:, :capacity], jnp.asarray(lengths, jnp.int32)
    constraints = _row_constraints(constraint, len(lengths), model.vocab_size)
    keys = _row_keys(keys, len(lengths))
    given = keys, model, drafter, tokens, lengths, policy, constraints
    # A number in a user's model may be a size, which must not be traced.
    compiles = _is_concrete(model) and _is_concrete(given, int, float)
    if not compiles:
        return _start(*given, capacity, options.top_logprobs)
    return _checked_start(model, (*given, capacity, options.top_logprobs))


def _checked_start(target: Target, arguments: tuple[PyTree, ...]) -> State:
    """`_start` as one program, once the state is known to fit in memory."""
    placement, what, remedy = target.placement, "init's state", "Lower capacity or the batch size."
    size = placement.bytes_per_device(_compiled_start.eval_shape(*arguments))
    require_memory(size, what, remedy, placement.device)
    with allocating(what, remedy):
        return _compiled_start(*arguments)


def _start(
    keys: Key[Array, " batch"],
    target: Target,
    drafter: draft.Drafter | None,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    policy: DraftPolicy | None,
    constraints: Sequence[Constraint | None],
    capacity: int,
    top: int,
) -> State:
    state = empty_state(keys, target, drafter, capacity, top, policy, constraints)
    return target.placement.by_rows(read_prompts(target, drafter, state, tokens, lengths, 0))


_compiled_start = Program(_start, static=("capacity", "top"))
"""Run eagerly, the loop over chunks would be compiled at each call, and JAX would keep them all."""


def _is_concrete(tree: PyTree, *also: type) -> bool:
    """Whether each leaf is an array that is not being traced, or of one of these types."""
    leaves, kinds = jax.tree.leaves(tree), (jax.Array, np.ndarray, np.generic, *also)
    return all(isinstance(x, kinds) and not isinstance(x, jax.core.Tracer) for x in leaves)


def empty_state(
    keys: Key[Array, " batch"],
    target: Target,
    drafter: draft.Drafter | None,
    capacity: int,
    top: int = 0,
    policy: DraftPolicy | None = None,
    constraints: Sequence[Constraint | None] = (),
) -> State:
    """A batch of rows that hold nothing, and count as ended."""
    batch, top = len(keys), min(top, target.vocab_size)
    state = State(
        keys=keys,
        tokens=jnp.zeros((batch, capacity), jnp.int32),
        lengths=jnp.zeros(batch, jnp.int32),
        prompt_lengths=jnp.zeros(batch, jnp.int32),
        logprobs=jnp.zeros((batch, capacity), jnp.float32),
        sampling_logprobs=jnp.zeros((batch, capacity), jnp.float32),
        top_tokens=jnp.zeros((batch, capacity, top), jnp.int32),
        top_logprobs=jnp.zeros((batch, capacity, top), jnp.float32),
        status=jnp.full(batch, int(Status.LENGTH), jnp.int32),
        counts=Counts.zeros(batch),
        cache=target._decoding_cache(batch, capacity),
        draft=None if drafter is None else drafter.init(batch, capacity),
        pace=jax.tree.map(lambda x: jnp.full((batch, *np.shape(x)), x, jnp.result_type(x)), policy),
        grammar=Constrained.start(constraints, batch),
    )
    return target.placement.by_rows(state)


@jax.named_scope("prefill")
def read_prompts(
    target: Target,
    drafter: draft.Drafter | None,
    state: State,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    cached: Int[ArrayLike, ""],
    drafts: Bool[ArrayLike, ""] = True,
) -> State:
    """Starts the rows of an empty state, whose caches already hold the first `cached` tokens.

    Unless `drafts`, a drafter that can catch up later reads nothing now. On a GPU it always reads,
    since a round with no loops would take long to catch up.
    """
    width = tokens.shape[1]
    valid = (lengths > 0) & (lengths < state.tokens.shape[1]) & (lengths <= width)
    lengths = jnp.where(valid, lengths, 0)
    prompts = jnp.where(jnp.arange(width)[None] < lengths[:, None], tokens, 0)
    valid &= ((prompts >= 0) & (prompts < target.vocab_size)).all(-1)
    size, layers = min(chunk_size(target), width), layers_of(drafter)

    def block_of(chunk: Array) -> Block:
        at = cached + chunk * size + jnp.arange(size, dtype=jnp.int32)
        # A prompt's last token stays out of the caches, since it opens the first round.
        positions = jnp.where(at[None] < lengths[:, None] - 1, at[None], PADDING)
        return Block(jnp.take(prompts, at, axis=1, mode="clip"), positions)

    def draft_reads(chunk: Array, draft_state: PyTree, hidden: tuple[Array, ...] = ()) -> PyTree:
        block = block_of(chunk)
        span = draft.Span(block.tokens, block.positions, hidden)
        return None if drafter is None else drafter.prefill(draft_state, span)

    def read_chunk(chunk: Array, caches: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        output = target.read_block(block := block_of(chunk), caches[0], layers)
        draft_state = caches[1] if apart else draft_reads(chunk, caches[1], output.hidden)
        return target.commit_block(output.cache, block), draft_state

    chunks, rewind = (lengths.max() - 1 - cached + size - 1) // size, rewinder(drafter)
    caches = state.cache, state.draft if rewind is None else rewind(state.draft, cached)
    apart = rewind is not None and target.placement.platform != "gpu"
    cache, draft_state = lax.fori_loop(jnp.int32(0), chunks, read_chunk, caches)
    if apart:
        wanted = jnp.where(drafts, chunks, 0)
        draft_state = lax.fori_loop(jnp.int32(0), wanted, draft_reads, draft_state)
    return state._replace(
        tokens=state.tokens.at[:, :width].set(prompts),
        lengths=lengths,
        prompt_lengths=lengths.copy(),  # one buffer cannot be donated twice
        status=jnp.where(valid, int(Status.RUNNING), int(Status.INVALID)).astype(jnp.int32),
        cache=cache,
        draft=draft_state,
    )


def _capacity(
    target: Target, tokens: ArrayLike, lengths: ArrayLike, options: Options, given: int | None
) -> int:
    try:
        tokens, lengths = jnp.asarray(tokens), jnp.asarray(lengths)
    except (TypeError, ValueError) as error:
        raise PromptError("init takes rows of token ids, padded to one width.") from error
    whole = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (tokens, lengths))
    if not whole or tokens.ndim != 2 or not tokens.size or lengths.shape != tokens.shape[:1]:
        raise PromptError(
            "init takes integer tokens [batch, width] and lengths [batch], not "
            f"{tokens.dtype}{list(tokens.shape)} and {lengths.dtype}{list(lengths.shape)}."
        )
    if given is None:
        if isinstance(options.max_new_tokens, jax.core.Tracer):
            raise OptionError("max_new_tokens is traced, so init needs capacity= for its shapes.")
        given = tokens.shape[1] + int(options.max_new_tokens.max()) + options.tree
    check_whole("capacity", given, least=2)
    return min(int(given), target.context_length)


def _check_values(target: Target, tokens: ArrayLike, lengths: ArrayLike, capacity: int) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((tokens, lengths))):
        return
    for row, length in zip(np.asarray(tokens), np.asarray(lengths), strict=True):
        most = min(len(row), capacity - 1)
        if not 0 < length <= most:
            raise PromptError(f"A prompt's length must be from 1 to {most}, not {length}.")
        if row[:length].min() < 0 or row[:length].max() >= target.vocab_size:
            raise PromptError(f"A prompt has an id outside the vocabulary of {target.vocab_size}.")


def _row_keys(keys: Array, batch: int) -> Array:
    try:
        keys = jax.random.wrap_key_data(keys) if keys.dtype == jnp.uint32 else keys
        jax.random.key_data(keys)
    except (AttributeError, TypeError) as error:
        raise OptionError(f"init takes keys from jax.random.key, not {keys!r}.") from error
    if keys.shape not in ((), (batch,)):
        raise OptionError(f"init takes one key or {batch}, one for each row, not {keys.shape}.")
    return keys.copy() if keys.shape else jax.random.split(keys, batch)


def _row_constraints(given: object, batch: int, vocab_size: int) -> list[Constraint | None]:
    if not isinstance(given, list | tuple):
        return [check_constraint(given, vocab_size)]
    if len(given) != batch:
        raise OptionError(f"init takes one constraint or {batch}, one a row, not {len(given)}.")
    return [check_constraint(constraint, vocab_size) for constraint in given]
