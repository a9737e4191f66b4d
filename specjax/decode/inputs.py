"""What a round is given, checked and adapted once as it enters."""

from dataclasses import replace
from typing import NamedTuple, Self, TypeGuard

import jax
import numpy as np
from jaxtyping import Array

from specjax import draft, ops, verify
from specjax.decode.state import State
from specjax.draft.choice import Choice
from specjax.errors import OptionError
from specjax.models import Model, Target, as_target
from specjax.models.model import Description
from specjax.ops.replay import UNDO, Recurrence
from specjax.policies import DraftPolicy
from specjax.sampling import Options
from specjax.verify.lossy import Lossy

LOSSY_POLICY = "A lossy verifier does more damage with more drafts, so it needs a fixed num_draft."


class RoundInputs(NamedTuple):
    """Everything but the state. The options have a value for each row."""

    target: Target
    drafter: draft.Drafter | None
    verifier: verify.Verifier
    options: Options

    @classmethod
    def checked(
        cls,
        model: Model,
        choice: Choice,
        rule: verify.Verifier | str,
        options: Options,
        state: State,
    ) -> Self:
        """From the arguments of `step`."""
        target, verifier = as_target(model), verify.verifier(rule)
        drafter, options = draft.drafter(choice, model), check_options(options)
        if drafter is not None and state.draft is None:
            raise OptionError("This state was made without a drafter. Give init the same as step.")
        if state.pace is not None and not verifier.exact:
            raise OptionError(f"{LOSSY_POLICY} Give init no policy.")
        is_recurrent = any(
            isinstance(x, Recurrence) for x in ops.states_in((state.cache, state.draft))
        )
        if is_recurrent and drafter is not None and options.num_draft >= UNDO:
            raise OptionError(f"With recurrent layers, num_draft must be at most {UNDO - 1}.")
        inputs = cls(target, drafter, verifier, options.for_rows(len(state.lengths)))
        if inputs.options.tree:
            check_tree(target, verifier, None if drafter is None else state.pace)
        return inputs.with_num_draft(0) if drafter is None else inputs

    def emitted(self, evidence: verify.Evidence) -> Array | None:
        """The distributions that a lossy verifier draws from, or None if it does not say."""
        return jax.vmap(self.verifier.emitted)(evidence) if has_emitted(self.verifier) else None

    def with_num_draft(self, num_draft: int, tree: int = 0) -> Self:
        return self._replace(options=replace(self.options, num_draft=num_draft, tree=tree))


def has_emitted(verifier: verify.Verifier) -> TypeGuard[Lossy]:
    """Whether a verifier has the one optional method of its protocol."""
    return hasattr(verifier, "emitted")


def check_options(options: object) -> Options:
    if not isinstance(options, Options):
        raise OptionError(f"options must be a specjax.Options, not {options!r}.")
    return options


def check_tree(
    target: Target | Description,
    verifier: verify.Verifier | None = None,
    policy: DraftPolicy | str | None = None,
) -> None:
    """Refuses a target, a verifier or a policy that cannot take trees."""
    if reason := target.why_no_trees:
        raise OptionError(f"Leave out tree, which {target.name} cannot take: {reason}.")
    if verifier is not None and not verifier.exact:
        raise OptionError("A tree is checked by an exact rule, so it takes no lossy verifier.")
    if isinstance(policy, DraftPolicy) and not policy.tree_shapes:
        raise OptionError(
            "This draft policy has no tree_shapes. Leave out tree, or give it to specjax.auto too."
        )


def check_bias(options: Options, vocab_size: int) -> None:
    """Refuses a bias on a token that the target does not have. `options` are checked ones."""
    tokens = options.logit_bias.tokens
    if not isinstance(tokens, jax.core.Tracer) and (last := np.asarray(tokens).max()) >= vocab_size:
        raise OptionError(
            f"logit_bias has the id {last}, but the model's are 0 to {vocab_size - 1}."
        )
