"""One round: draft, score, verify, commit."""

from specjax.decode.commit import commit
from specjax.decode.drafting import Drafts, draft
from specjax.decode.inputs import RoundInputs
from specjax.decode.scoring import score, verify
from specjax.decode.state import Info, State
from specjax.decode.trees import draft_tree, score_tree, verify_tree
from specjax.decode.widths import at_narrowest_width, in_chosen_form
from specjax.draft.choice import Choice
from specjax.draft.tree import Tree
from specjax.models import Model
from specjax.sampling import Options
from specjax.verify import Verifier


def step(
    target: Model, drafter: Choice, verifier: Verifier | str, options: Options, state: State
) -> tuple[State, Info]:
    """Runs one round of speculative decoding (Leviathan et al., 2023; Chen et al., 2023).

    The drafter proposes up to k tokens from its distributions q. One pass of the target gives its
    own distribution p in all k + 1 slots. The verifier keeps some of the drafts and draws one more
    token, so each running row gains 1 to k + 1 tokens that are distributed as the target's own.
    With `options.tree`, the drafts form a tree of depth k, and one path through it is kept.
    Without a drafter this is plain decoding. Rows that have ended do not change.

    The function is pure. Under `jax.jit`, donate `state`, or each round copies the caches.

    Args:
        target: A model from `load`, or any `Model`.
        drafter: The same that `init` was given.
        verifier: A name such as "block", or a `Verifier`.
        options: How to sample. `num_draft` is k, or the most that the state's policy may choose.
        state: From `init`, or from the last round.

    Returns:
        The new state, and what this round added.

    Raises:
        OptionError: If an argument is of the wrong kind, or does not suit the state.
        ModelError: If the drafter does not suit the target.

    Examples:
        >>> import jax, specjax
        >>> target, draft = specjax.testing.toy_model(0), specjax.testing.toy_model(1)
        >>> options = specjax.Options(temperature=1.0, max_new_tokens=8)
        >>> state = specjax.init(jax.random.key(0), target, draft, [[1, 2]], [2], options)
        >>> state = jax.lax.while_loop(
        ...     lambda state: ~state.done.all(),
        ...     lambda state: specjax.step(target, draft, "block", options, state)[0],
        ...     state,
        ... )
        >>> state.lengths.tolist()
        [10]
    """
    inputs = RoundInputs.checked(target, drafter, verifier, options, state)
    return in_chosen_form(one_round, inputs, state)


def one_round(inputs: RoundInputs, state: State) -> tuple[State, Info]:
    """A round in the one form that its options give."""
    if inputs.options.tree:
        tree, state = draft_tree(inputs, state)
        return verify_and_commit_tree(inputs, tree, state)
    drafts, state = draft(inputs, state)
    return at_narrowest_width(verify_and_commit, inputs, drafts, state)


def verify_and_commit(inputs: RoundInputs, drafts: Drafts, state: State) -> tuple[State, Info]:
    """The rest of a round, once its drafts are made."""
    drafts = drafts.valid_prefix()
    scores = score(inputs, drafts, state)
    judgement = verify(inputs, drafts, scores, state)
    return commit(inputs, drafts, scores, judgement, state)


def verify_and_commit_tree(inputs: RoundInputs, tree: Tree, state: State) -> tuple[State, Info]:
    """The same for a tree."""
    scores = score_tree(inputs, tree, state)
    path, scores, judgement = verify_tree(inputs, tree, scores, state)
    return commit(inputs, path, scores, judgement, state)
