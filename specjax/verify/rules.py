"""Makes verifiers from their names, and from plain functions of arrays."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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
    """A `Verifier` made from a function with the signature of `block`.

    Attributes:
        judge: A function from `(key, draft_tokens, draft_probs, target_probs)` to the number of
            drafts that are accepted and the token that follows them.
        exact: Whether `judge` leaves the target's distribution unchanged. specjax takes this on
            trust, and `specjax.testing.check_verifier` tests it.

    Examples:
        >>> import jax, jax.numpy as jnp, specjax
        >>> def reject_all(key, draft_tokens, draft_probs, target_probs):
        ...     return jnp.int32(0), jax.random.categorical(key, jnp.log(target_probs[0]))
        >>> rule = specjax.verify.Rule(reject_all, exact=True)
        >>> specjax.verify.verifier(rule) is rule
        True
    """

    judge: Callable[[Array, Array, Array, Array], tuple[Array, Array]]
    exact: bool = False

    def draw(self, keys: Keys, slot: Int[Array, ""], probs: Float[Array, " vocab"]) -> Array:
        """Draws a draft with noise that is independent of the key that `judge` gets.

        Args:
            keys: The row's random keys for this round.
            slot: The draft's position in the round, from 0.
            probs: The drafter's distribution in that slot, as [vocab].

        Returns:
            A token id that is distributed as `probs`.
        """
        return draw(keys.key(Purpose.DRAFT, slot), probs)

    def __call__(self, keys: Keys, evidence: Evidence) -> Verdict:
        """Calls `judge` on one row's drafts.

        Args:
            keys: The row's random keys for this round.
            evidence: The drafts, and both models' distributions.

        Returns:
            What `judge` returns, as a `Verdict`.
        """
        arrays = evidence.draft_tokens, evidence.draft_probs, evidence.target_probs
        return Verdict(*self.judge(keys.key(Purpose.VERIFY), *arrays))


class _LossyKind(NamedTuple):
    """A lossy verifier that is named with its threshold, as in "top-k:3"."""

    build: Callable[..., Verifier]
    parse: Callable[[str], float]
    in_range: Callable[[float], bool]
    expected: str
    """What `parse` and `in_range` accept, in words."""
    example: float


_EXACT: dict[str, Verifier] = {
    "block": Rule(block, exact=True),
    "rejection": Rule(rejection, exact=True),
    "coupled": Coupled(),
}
_FRACTION = "a number above 0 and at most 1"
_LOSSY = {
    "top-k": _LossyKind(TopK, int, lambda k: k >= 1, "a whole number, 1 or more", 3),
    "lenience": _LossyKind(Lenience, float, lambda x: 0 < x <= 1, _FRACTION, 0.5),
    "gap": _LossyKind(Gap, float, lambda x: 0 <= x < math.inf, "a finite number, 0 or more", 0.6),
    "typical": _LossyKind(Typical, float, lambda x: 0 < x <= 1, _FRACTION, 0.09),
}


def verifier(choice: object) -> Verifier:
    """Returns the verifier that a name stands for.

    Args:
        choice: The name of an exact verifier ("block", "rejection" or "coupled"), or of a lossy one
            with its threshold ("top-k:K", "lenience:L", "gap:D" or "typical:E"). The functions
            `block` and `rejection` stand for their names, and a `Verifier` is returned as it is.

    Returns:
        A verifier, which `specjax.step` and `specjax.generate` accept.

    Raises:
        OptionError: If the name is unknown, or the threshold is out of range.

    Examples:
        >>> import specjax
        >>> specjax.verify.verifier("block").exact
        True
        >>> specjax.verify.verifier("top-k:3").exact
        False
    """
    if isinstance(choice, Verifier):
        return choice
    for name, rule in _EXACT.items():
        if choice is getattr(rule, "judge", rule) or (isinstance(choice, str) and choice == name):
            return rule
    if isinstance(choice, str) and choice.partition(":")[0] in _LOSSY:
        return _lossy(choice)
    hint = " specjax.verify.Rule makes one of a function." if callable(choice) else ""
    raise OptionError(
        f"verifier must be {', '.join(_EXACT)}, a lossy one (top-k:K, lenience:L, gap:D, "
        f"typical:E) or a Verifier, not {choice!r}.{hint}"
    )


def _lossy(choice: str) -> Verifier:
    name, _, text = choice.partition(":")
    kind = _LOSSY[name]
    with contextlib.suppress(ValueError):
        if kind.in_range(threshold := kind.parse(text)):
            return kind.build(threshold)
    usage = f"{kind.expected}, as in {name}:{kind.example}"
    raise OptionError(f"The verifier {name} takes {usage}, not {text!r}.")
