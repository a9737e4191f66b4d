"""The errors that a user can cause. Each message names the value at fault and the remedy."""

import contextlib
from collections.abc import Iterator


class SpecjaxError(Exception):
    """The base of the errors that specjax raises for a bad model, input, option or file.

    Examples:
        >>> import specjax
        >>> try:
        ...     specjax.verify.verifier("blok")
        ... except specjax.SpecjaxError as error:
        ...     print(error)
        verifier must be block, rejection, coupled, ... not 'blok'.
    """


class ModelError(SpecjaxError):
    """A model is missing, damaged, unsupported or too large, or a draft does not fit its target.

    Examples:
        >>> import specjax
        >>> specjax.load("./no-such-folder")
        Traceback (most recent call last):
        specjax.errors.ModelError: ...no-such-folder...
    """


class PromptError(SpecjaxError, ValueError):
    """A prompt, or a file of prompts, cannot be used.

    Examples:
        >>> import specjax
        >>> model = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> specjax.generate(model, [{"content": "Hello"}])
        Traceback (most recent call last):
        specjax.errors.PromptError: Message 1 needs a 'role' and a 'content': ...
    """


class OptionError(SpecjaxError, ValueError):
    """An option is unknown or out of range, or a grammar cannot be enforced.

    Examples:
        >>> import specjax
        >>> specjax.theory.speedup(alpha=1.5, k=4)
        Traceback (most recent call last):
        specjax.errors.OptionError: alpha is a probability, so it must be from 0 to 1, not 1.5.
    """


class NumericalError(SpecjaxError, ArithmeticError):
    """A model gave numbers that describe no distribution, such as logits that are NaN.

    Examples:
        >>> import jax, jax.numpy as jnp, specjax
        >>> @jax.tree_util.register_static
        ... class Broken:
        ...     vocab_size, context_length = 2, 16
        ...     def init_cache(self, batch, capacity):
        ...         return jnp.zeros((batch, capacity))
        ...     def __call__(self, tokens, positions, cache):
        ...         return jnp.full((*tokens.shape, 2), jnp.nan), cache
        >>> specjax.generate(Broken(), [0], max_new_tokens=1)
        Traceback (most recent call last):
        specjax.errors.NumericalError: ...NaN...
    """


class EndpointError(SpecjaxError):
    """A provider's API cannot be reached, refuses a request, or does not reply with a completion.

    `specjax.collect` raises it.

    Examples:
        >>> import specjax
        >>> issubclass(specjax.EndpointError, specjax.SpecjaxError)
        True
    """


class StorageError(SpecjaxError):
    """A result cannot be written, or a stored one cannot be used.

    For example, the disk is full, another process is writing the same file, or a newer release of
    specjax wrote it.

    Examples:
        >>> import specjax
        >>> issubclass(specjax.StorageError, specjax.SpecjaxError)
        True
    """


class BusyError(SpecjaxError):
    """An `Engine` has as many requests waiting as it takes. Submit this one again later.

    Examples:
        >>> import specjax
        >>> issubclass(specjax.BusyError, specjax.SpecjaxError)
        True
    """


class CancelledError(SpecjaxError):
    """A request was cancelled before it ended, so it has no result.

    Examples:
        >>> import specjax
        >>> issubclass(specjax.CancelledError, specjax.SpecjaxError)
        True
    """


class MissingExtraError(SpecjaxError, ImportError):
    """A part of specjax needs packages that are not installed."""


@contextlib.contextmanager
def needing_extra(extra: str, part: str) -> Iterator[None]:
    """For the imports of a part whose packages are optional."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{part} needs {error.name}. In specjax's clone, run: pip install '.[{extra}]'"
        ) from None


@contextlib.contextmanager
def located(place: str | None) -> Iterator[None]:
    """Starts the message of a bad prompt or option with where it is from, such as a file's line."""
    try:
        yield
    except (PromptError, OptionError) as error:
        raise type(error)(f"{place}: {error}" if place else str(error)) from None
