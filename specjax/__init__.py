"""Speculative decoding for JAX: the target model's own output, sooner."""

from importlib import import_module as _import_module

from specjax import draft, policies, theory, verify
from specjax.constraints import Constraint
from specjax.decode import State, Status, init, step
from specjax.errors import (
    EndpointError,
    ModelError,
    NumericalError,
    OptionError,
    PromptError,
    SpecjaxError,
    StorageError,
)
from specjax.generation.api import generate, generate_batch, stream
from specjax.generation.cache import PromptCache
from specjax.generation.completion import Completion, Piece, Stats
from specjax.generation.constraints import constraint
from specjax.generation.policies import auto
from specjax.generation.settings import PerPrompt
from specjax.measure import audit, bench, plan, sweep
from specjax.models import Model, load
from specjax.ops import PADDING
from specjax.sampling import Options

__version__ = "0.1.0"

__all__ = [
    "PADDING",
    "Completion",
    "Constraint",
    "EndpointError",
    "Model",
    "ModelError",
    "NumericalError",
    "OptionError",
    "Options",
    "PerPrompt",
    "Piece",
    "PromptCache",
    "PromptError",
    "SpecjaxError",
    "State",
    "Stats",
    "Status",
    "StorageError",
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
    "step",
    "stream",
    "sweep",
    "testing",
    "theory",
    "verify",
]


def __getattr__(name: str) -> object:
    """Imports what decoding does not need, such as Optax and Orbax, only when it is asked for."""
    if name in ("distill", "testing"):
        return _import_module(f"specjax.{name}")
    if name == "collect":
        return _import_module("specjax.measure.endpoint.collection").collect
    raise AttributeError(f"module 'specjax' has no attribute {name!r}")
