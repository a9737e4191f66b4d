"""Speculative decoding for JAX: the target model's own output, sooner."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

from specjax.errors import (
    BusyError,
    CancelledError,
    EndpointError,
    ModelError,
    NumericalError,
    OptionError,
    PromptError,
    SpecjaxError,
    StorageError,
)

TYPE_CHECKING = False  # as in `typing`, which takes longer to import than all of this
if TYPE_CHECKING:
    from specjax.exports import *  # noqa: F403

__version__ = "0.2.0"

__all__ = [
    "PADDING",
    "BusyError",
    "CancelledError",
    "Completion",
    "Constraint",
    "EndpointError",
    "Engine",
    "Model",
    "ModelError",
    "NumericalError",
    "OptionError",
    "Options",
    "PerPrompt",
    "Piece",
    "PromptCache",
    "PromptError",
    "Score",
    "SpecjaxError",
    "State",
    "Stats",
    "Status",
    "StorageError",
    "Submission",
    "audit",
    "auto",
    "bench",
    "collect",
    "constraint",
    "distill",
    "draft",
    "generate",
    "generate_batch",
    "init",
    "load",
    "plan",
    "policies",
    "score",
    "step",
    "stream",
    "sweep",
    "testing",
    "theory",
    "verify",
]


def __getattr__(name: str) -> object:
    """Imports a name when it is first asked for.

    So the command takes Ctrl-C before JAX is imported, and decoding needs neither Optax nor Orbax.
    """
    if name.isidentifier() and name[0] != "_" and _find_spec(f"specjax.{name}"):
        return _import_module(f"specjax.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    home = "measure.endpoint.collection" if name == "collect" else "exports"
    return globals().setdefault(name, getattr(_import_module(f"specjax.{home}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
