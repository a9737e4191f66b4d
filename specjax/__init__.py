"""Speculative decoding for JAX: the target model's own output, sooner."""

from importlib.metadata import version as _version

from specjax import draft, theory, verify
from specjax.decode import State, Status, init, step
from specjax.errors import ModelError, NumericalError, OptionError, PromptError, SpecjaxError
from specjax.generation import (
    Completion,
    PerPrompt,
    Piece,
    Stats,
    generate,
    generate_batch,
    stream,
)
from specjax.measure import bench
from specjax.models import Model, load
from specjax.ops import PADDING
from specjax.sampling import Options

__version__ = _version("specjax")

__all__ = [
    "PADDING",
    "Completion",
    "Model",
    "ModelError",
    "NumericalError",
    "OptionError",
    "Options",
    "PerPrompt",
    "Piece",
    "PromptError",
    "SpecjaxError",
    "State",
    "Stats",
    "Status",
    "bench",
    "draft",
    "generate",
    "generate_batch",
    "init",
    "load",
    "step",
    "stream",
    "theory",
    "verify",
]
