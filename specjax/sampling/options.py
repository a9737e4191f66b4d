"""The options of decoding, as a pytree, so that changing a value compiles nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from specjax.errors import OptionError
from specjax.sampling import values
from specjax.sampling.values import Value, count, is_whole, real

MAX_NUM_DRAFT = 64
"""Far more than pays. A round holds two distributions over the vocabulary for each slot."""
MAX_TREE = 255
"""Published trees have up to about 100 nodes. A round holds a distribution for each."""

NUMBERS = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
"""The options that are one number for each row."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Options:
    """How `init` and `step` decode.

    It is a pytree, so new values compile nothing, and may be traced. Each number may also be an
    array with one for each row. Only `num_draft`, `top_logprobs` and `tree` are shapes. The bias
    and the penalties apply first, and then the temperature and the three filters in their order.

    Attributes:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps the k likeliest tokens, and any that tie with the last. 0 or None keeps all.
        top_p: Keeps the fewest likeliest tokens that hold this much of what is left, with ties.
        min_p: Keeps the tokens that have this share of the likeliest one's probability.
        repetition_penalty: For each token in the prompt or the output, divides its logit if that
            is positive, and multiplies it if not.
        presence_penalty: Is taken from the logit of each token in the output.
        frequency_penalty: The same, once for each time that the token is there.
        logit_bias: A dict from token ids to what is added to their logits.
        max_new_tokens: The budget.
        min_new_tokens: No end token comes among this many.
        stop_tokens: Ids that end a row. Negative ids pad the rows of a [batch, n] array.
        num_draft: Tokens drafted in each round, or the most that a draft policy may choose.
        top_logprobs: How many of the target's likeliest tokens to record at each position.
        tree: Check a tree of this many drafts, no deeper than `num_draft`. Under a draft policy it
            is the most. 0 or None keeps to chains.

    Examples:
        >>> import specjax
        >>> options = specjax.Options(temperature=[0.0, 0.5], max_new_tokens=16).for_rows(2)
        >>> options.temperature.tolist(), options.max_new_tokens.tolist()
        ([0.0, 0.5], [16, 16])
    """

    temperature: Value = 0.0
    top_k: Value = 0
    top_p: Value = 1.0
    min_p: Value = 0.0
    repetition_penalty: Value = 1.0
    presence_penalty: Value = 0.0
    frequency_penalty: Value = 0.0
    logit_bias: Value = None
    max_new_tokens: Value = 256
    min_new_tokens: Value = 0
    stop_tokens: Value = ()
    num_draft: int = field(default=4, metadata={"static": True})
    top_logprobs: int = field(default=0, metadata={"static": True})
    tree: int = field(default=0, metadata={"static": True})

    def checked(self) -> "Options":
        """Checks the options. Traced values cannot be checked, and pass.

        Returns:
            The same options as arrays of fixed types.

        Raises:
            OptionError: If one is of the wrong kind or out of range.
        """
        if not is_whole(self.num_draft) or not 0 <= self.num_draft <= MAX_NUM_DRAFT:
            raise OptionError(
                f"num_draft must be a whole number from 0 to {MAX_NUM_DRAFT}, "
                f'or for generate "auto", not {self.num_draft!r}.'
            )
        values.check_whole("top_logprobs", self.top_logprobs, least=0)
        top_k = 0 if self.top_k is None else self.top_k
        top_p = 1.0 if self.top_p is None else self.top_p
        min_p = 0.0 if self.min_p is None else self.min_p
        return Options(
            temperature=real("temperature", self.temperature, ", 0 or more", lambda t: t >= 0),
            top_k=count("top_k", top_k, least=0),
            top_p=real("top_p", top_p, ", above 0 and at most 1", lambda p: (p > 0) & (p <= 1)),
            min_p=real("min_p", min_p, " from 0 to 1", lambda p: (p >= 0) & (p <= 1)),
            repetition_penalty=real(
                "repetition_penalty", self.repetition_penalty, " above 0", lambda r: r > 0
            ),
            presence_penalty=real("presence_penalty", self.presence_penalty),
            frequency_penalty=real("frequency_penalty", self.frequency_penalty),
            logit_bias=values.bias(self.logit_bias),
            max_new_tokens=count("max_new_tokens", self.max_new_tokens, least=1),
            min_new_tokens=count("min_new_tokens", self.min_new_tokens, least=0),
            stop_tokens=values.stop_tokens(self.stop_tokens),
            num_draft=int(self.num_draft),
            top_logprobs=int(self.top_logprobs),
            tree=tree_size(self.tree),
        )

    def for_rows(self, batch: int) -> "Options":
        """Checks the options, and gives each row its own.

        Args:
            batch: The number of rows.

        Returns:
            The same options with a leading axis of `batch` on every array.

        Raises:
            OptionError: If one is invalid, or has values for another number of rows.
        """

        def spread(path: jax.tree_util.KeyPath, array: jax.Array) -> jax.Array:
            name = path[0].name
            shape = (batch,) if name in NUMBERS else (batch, array.shape[-1])
            if array.shape not in (shape, shape[1:]):
                raise OptionError(f"{name} has shape {array.shape}, not one for {batch} rows.")
            return jnp.broadcast_to(array, shape)

        return jax.tree.map_with_path(spread, self.checked())


def tree_size(given: object) -> int:
    """Checks a value of the option `tree`."""
    size = 0 if given is None else given
    if not is_whole(size) or not 0 <= size <= MAX_TREE:
        raise OptionError(f"tree must be a whole number from 0 to {MAX_TREE}, not {given!r:.80}.")
    return int(size)


def stack(rows: Sequence[Options]) -> Options:
    """The options of a batch, from the checked options of each row."""

    def column(*cells: np.ndarray) -> np.ndarray:
        width = max(cell.size for cell in cells)
        return np.stack([values.pad(cell, width) if cell.ndim else cell for cell in cells])

    return jax.tree.map(column, *rows)
