"""Verifiers by name, and from plain functions of arrays."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from specjax.errors import OptionError
from specjax.sampling import Keys, Purpose, draw
from specjax.verify.coupled import Coupled
from specjax.verify.exact import block, rejection
from specjax.verify.lossy import Gap, Lenience, TopK, Typical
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
_SHARE = float, lambda x: 0 < x <= 1, "a number above 0 and at most 1"
_LOSSY: dict[str, tuple[Any, ...]] = {
    "top-k": (TopK, int, lambda k: k >= 1, "a whole number, 1 or more", 3),
    "lenience": (Lenience, *_SHARE, 0.5),
    "gap": (Gap, float, lambda nats: 0 <= nats < math.inf, "a finite number, 0 or more", 0.6),
    "typical": (Typical, *_SHARE, 0.09),
}


def verifier(choice: object) -> Verifier:
    """The verifier that a name stands for. A `Verifier` stands for itself.

    >>> verifier("block").exact, verifier("top-k:3").exact
    (True, False)
    """
    if isinstance(choice, Verifier):
        return choice
    for name, rule in _NAMED.items():
        if choice is getattr(rule, "judge", rule) or (isinstance(choice, str) and choice == name):
            return rule
    if isinstance(choice, str) and choice.partition(":")[0] in _LOSSY:
        return _lossy(choice)
    hint = " specjax.verify.Rule makes one of a function." if callable(choice) else ""
    raise OptionError(
        f"verifier must be {', '.join(_NAMED)}, a lossy one (top-k:K, lenience:L, gap:D, "
        f"typical:E) or a Verifier, not {choice!r}.{hint}"
    )


def _lossy(choice: str) -> Verifier:
    name, _, text = choice.partition(":")
    rule, number, allowed, wanted, example = _LOSSY[name]
    with contextlib.suppress(ValueError):
        if allowed(value := number(text)):
            return rule(value)
    raise OptionError(f"The verifier {name} takes {wanted}, as in {name}:{example}, not {text!r}.")
