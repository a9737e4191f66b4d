"""Verifiers by name, and from plain functions of arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array, Float, Int

from specjax.errors import OptionError
from specjax.sampling import Keys, Purpose, draw
from specjax.verify.coupled import Coupled
from specjax.verify.exact import block, rejection
from specjax.verify.protocol import Evidence, Verdict, Verifier


@jax.tree_util.register_static
@dataclass(frozen=True)
class Rule:
    """The `Verifier` of a function with the signature of `block`."""

    judge: Callable[[Array, Array, Array, Array], tuple[Array, Array]]
    exact: bool = False

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        return draw(keys.key(Purpose.DRAFT, slot), probs)

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        arrays = evidence.draft_tokens, evidence.draft_probs, evidence.target_probs
        return Verdict(*self.judge(keys.key(Purpose.VERIFY), *arrays))


_NAMED: dict[str, Verifier] = {
    "block": Rule(block, exact=True),
    "rejection": Rule(rejection, exact=True),
    "coupled": Coupled(),
}


def verifier(choice: object) -> Verifier:
    """The verifier that a name stands for. A `Verifier` stands for itself.

    >>> verifier("block").exact
    True
    """
    if isinstance(choice, Verifier):
        return choice
    for name, rule in _NAMED.items():
        if choice is getattr(rule, "judge", rule) or (isinstance(choice, str) and choice == name):
            return rule
    hint = " specjax.verify.Rule makes one of a function." if callable(choice) else ""
    raise OptionError(f"verifier must be {', '.join(_NAMED)} or a Verifier, not {choice!r}.{hint}")
