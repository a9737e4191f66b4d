"""The errors that a user can cause. Each message names the value at fault and the remedy."""


class SpecjaxError(Exception):
    """The base of every error that specjax raises on purpose."""


class ModelError(SpecjaxError):
    """A model is missing, damaged, unsupported or too large, or does not suit its partner."""


class PromptError(SpecjaxError, ValueError):
    """A prompt, or a file of them, cannot be used."""


class OptionError(SpecjaxError, ValueError):
    """An option is unknown or out of range."""


class NumericalError(SpecjaxError, ArithmeticError):
    """A model gave numbers that describe no distribution."""


class EndpointError(SpecjaxError):
    """A provider's API cannot be reached, refuses, or does not reply with a completion."""


class StorageError(SpecjaxError):
    """A result cannot be written, or what was stored cannot be used."""
