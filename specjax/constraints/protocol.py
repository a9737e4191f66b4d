"""What the round asks of a constraint. All of it is for one row, and is mapped over the batch."""

import abc
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree


class Constraint(abc.ABC):
    """A state machine that says which tokens may come next.

    The output has the distribution of plain decoding with each forbidden token's logit set to -inf,
    whatever the drafter. A subclass is a registered dataclass with `start`, `mask` and `advance`.
    Its state is a pytree of arrays, in which some token must always be allowed.

    Examples:
        This constraint never lets a token follow itself.

        >>> import dataclasses, jax, jax.numpy as jnp, specjax
        >>> @jax.tree_util.register_dataclass
        ... @dataclasses.dataclass(frozen=True)
        ... class NoRepeats(specjax.Constraint):
        ...     def start(self):
        ...         return jnp.int32(-1)
        ...     def mask(self, last):
        ...         return jnp.arange(4) != last
        ...     def advance(self, last, token):
        ...         return token
        >>> target = specjax.testing.toy_model(0, vocab_size=4)
        >>> tokens = specjax.generate(target, [0], constraint=NoRepeats(), max_new_tokens=8).tokens
        >>> any(a == b for a, b in zip(tokens, tokens[1:]))
        False
    """

    @abc.abstractmethod
    def start(self) -> PyTree:
        """The state before the first new token.

        Returns:
            A pytree of arrays.
        """

    @abc.abstractmethod
    def mask(self, state: PyTree) -> Bool[Array, " vocab"]:
        """Whether each token of the target's vocabulary may come next.

        Args:
            state: From `start` or `advance`.

        Returns:
            A bool for each token.
        """

    @abc.abstractmethod
    def advance(self, state: PyTree, token: Int[Array, ""]) -> PyTree:
        """The state after a token. After a forbidden one, any state of the same shape will do.

        Args:
            state: From `start` or `advance`.
            token: The id of the next token.

        Returns:
            A pytree with the shapes and types of `state`.
        """

    def allows(self, state: PyTree, token: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether one token may come next. Override it if that costs less than the whole mask.

        Args:
            state: From `start` or `advance`.
            token: The id of the next token.

        Returns:
            That entry of the mask.
        """
        return jnp.asarray(self.mask(state))[token]

    def forced(self, state: PyTree) -> Int[Array, ""]:
        """The only token that may come next, which then becomes the draft.

        Args:
            state: From `start` or `advance`.

        Returns:
            Its id, or -1 if there may be others.
        """
        return jnp.int32(-1)

    def is_end(self, token: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether a token ends the text, as those of `options.stop_tokens` do.

        Args:
            token: An id.

        Returns:
            By default False.
        """
        return jnp.bool_(False)

    def padded_like(self, largest: Self) -> Self:
        """The same constraint in the shapes that it will share with the largest in its batch.

        Args:
            largest: The constraint of the batch that has the most entries.

        Returns:
            By default this one as it is, so all must have the same shapes.
        """
        return self
