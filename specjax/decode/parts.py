"""The three parts of a round: a target, a drafter and a verifier."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from specjax.draft import Drafter
from specjax.errors import ModelError, OptionError
from specjax.models import Model
from specjax.models.eagle import EagleHead
from specjax.pytrees import forget_lookalikes
from specjax.sampling import Options


def check_target(target: object) -> None:
    if isinstance(target, EagleHead):
        target.description.require_whole()
    if not isinstance(target, Model):
        raise OptionError(f"The target must be a model from specjax.load, not {target!r}.")


def check_options(options: object) -> Options:
    if not isinstance(options, Options):
        raise OptionError(f"options must be a specjax.Options, not {options!r}.")
    return options


def check_bias(options: Options, vocab_size: int) -> None:
    """Refuses a bias on a token that the target does not have. `options` are checked ones."""
    tokens = options.logit_bias.tokens
    if not isinstance(tokens, jax.core.Tracer) and (last := np.asarray(tokens).max()) >= vocab_size:
        raise OptionError(
            f"logit_bias has the id {last}, but the model's are 0 to {vocab_size - 1}."
        )


def check_pytrees(**parts: object) -> None:
    """Says which part cannot be an argument of `jax.jit`, before JAX says it less clearly."""
    for name, part in parts.items():
        for leaf in jax.tree.leaves(part):
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
                raise OptionError(
                    f"The {name} must be a pytree of arrays, but it holds {type(leaf).__name__}. "
                    "See jax.tree_util.register_dataclass."
                )
        forget_lookalikes(name, part)


def run_target(
    target: Model, drafter: Drafter | None, tokens: Array, positions: Array, cache: Any
) -> tuple[Array, tuple[Array, ...], Any]:
    """The target's logits, the hidden states that the drafter reads, and the new cache."""
    if drafter is None or not drafter.layers:
        logits, cache = target(tokens, positions, cache)
        return logits, (), cache
    if not hasattr(target, "with_hidden"):
        raise ModelError("The drafter reads hidden states, but the target has no `with_hidden`.")
    logits, hidden, cache = target.with_hidden(tokens, positions, cache)
    return logits, tuple(hidden[layer] for layer in drafter.layers), cache
