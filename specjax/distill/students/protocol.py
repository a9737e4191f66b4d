"""What the trainer asks of the draft that it trains, whether that is a model or a head."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from specjax import ops
from specjax.distill.data.packing import Batch
from specjax.distill.data.shard import Sample
from specjax.distill.objective import Objective, Sums
from specjax.distill.settings import Settings
from specjax.models.config import Config
from specjax.models.families import Family
from specjax.models.heads import Head
from specjax.models.model import Description, Pretrained
from specjax.models.modules import Weights

Draft = TypeVar("Draft", Pretrained, Head)
Tensors = dict[str, np.ndarray]
Samples = Iterable[Sample]

FINGERPRINT_STRIDE = 61
"""A fingerprint reads one row in so many. A prime does not fall in step with attention's heads."""


class Parameters(NamedTuple):
    """A student's arrays. The names of the fields are those in stored checkpoints."""

    weights: dict[str, PyTree]
    """The float32 arrays that are trained."""
    shortlist: Int[Array, " kept"] | None = None
    """The ids of a trimmed vocabulary, in order."""
    frozen: dict[str, Array] | None = None
    """Weights that the forward pass reads but that are not trained."""


@dataclass
class Student(ABC, Generic[Draft]):
    """A draft as it was given, with the target that it learns from. Each kind is a subclass."""

    draft: Draft
    """It is on no mesh, since training divides the weights among devices in its own way."""
    target: Pretrained
    settings: Settings

    library: ClassVar[str]
    """The package in whose format it is exported."""
    usage: ClassVar[str]
    """For the model card: the end of "Give this folder to specjax as `--draft`, or ..."."""
    by_slot: ClassVar[bool] = False
    """Whether each slot is trained apart, so that a run reports the acceptance of each."""
    shares_openings: ClassVar[bool] = False
    """Whether the samples in a packed row can all attend to one copy of their common opening."""
    target_layers: tuple[int, ...] = ()
    """The target's hidden states that it reads. They are cached with the data."""

    @abstractmethod
    def __post_init__(self) -> None:
        """Takes the draft off its mesh, and sets `target_layers`."""

    @property
    def description(self) -> Description:
        """The trained draft's. It has its own shape, but the target's tokens."""
        given, target = self.draft.description, self.target
        given = replace(given, tokenizer=target.tokenizer, stop_tokens=target.stop_tokens)
        return replace(given, config=replace(given.config, vocab_size=target.vocab_size))

    @property
    def shortlist_size(self) -> int | None:
        """How many tokens to choose from the data, or None if the draft keeps those it has."""
        return self.settings.vocab

    @staticmethod
    def defaults(given: Description | None) -> dict[str, object]:
        """The settings that suit a given draft, or a new one, better than the usual defaults."""
        return {}

    @staticmethod
    @abstractmethod
    def check(draft: Description, target: Description, settings: Settings) -> None:
        """Refuses a target or settings that do not suit the draft, before any weights are read."""

    @staticmethod
    @abstractmethod
    def fingerprint(draft: Draft) -> str:
        """Tells a draft from any other, so that a run is resumed only with its own."""

    @abstractmethod
    def initial_parameters(self, shortlist: np.ndarray | None) -> Parameters:
        """Where training starts. `shortlist` has the `shortlist_size` ids that were chosen."""

    def fitted(
        self, parameters: Parameters, texts: Sequence[Sample], scored: Samples
    ) -> Parameters:
        """A new draft's first parameters, improved by what is quick to work out from its data.

        `scored` has the same texts with the target's states, which may be computed as it is read.
        """
        return parameters

    @staticmethod
    def relative_rate(name: str, weight: Array) -> float:
        """A weight's learning rate over the run's."""
        return 1.0

    def fixed_weights(self, shortlist: np.ndarray | None) -> dict[str, PyTree] | None:
        """Weights that a pass reads as `Parameters.frozen`, but that are not worth storing."""
        return None

    def fixed_for(
        self, target: Pretrained, fixed: dict[str, PyTree] | None
    ) -> dict[str, PyTree] | None:
        """Those weights once the target's have changed, since a head may borrow some."""
        return fixed

    def over_target_tokens(self) -> Draft:
        """The given draft in a form that reads the target's ids as they are."""
        return self.draft

    def as_decoded(self, draft: Draft) -> Draft:
        """A draft in the format that it is measured in."""
        return draft

    @staticmethod
    @abstractmethod
    def row_sums(objective: Objective, parameters: Parameters, batch: Batch) -> Sums:
        """The loss and the acceptance of each packed row. It is traced and differentiated."""

    @abstractmethod
    def to_draft(self, parameters: Parameters) -> Draft:
        """The parameters as `load` would give them, on no mesh. It can be passed as `draft=`."""

    @abstractmethod
    def export(self, folder: Path, parameters: Parameters) -> Tensors:
        """Writes the config and the other small files, and returns the tensors to be saved."""


def for_decoder(
    weight: Array | np.ndarray, backend: str, dtype: str, quantize: str | None = None
) -> ops.Weight:
    """A copy of a float32 weight, rounded and packed as `load` would hold it."""
    narrow = weight.astype(jnp.dtype(dtype))
    if weight.ndim == 1:
        return jnp.array(narrow, jnp.float32)
    return ops.prepare(np.array(narrow), backend, quantize)


def for_checkpoint(weights: Weights, family: Family, config: Config, dtype: str) -> Tensors:
    """The weights under a family's own names and in its layout: the inverse of loading."""
    tensors = {}
    for name, source in family.sources(config).items():
        whole = (np.asarray(weights[name]) - source.offset).astype(jnp.dtype(dtype))
        for part, rows in source.split(whole).items():
            tensors[family.body + part] = np.ascontiguousarray(source.as_stored(part, rows))
    return tensors
