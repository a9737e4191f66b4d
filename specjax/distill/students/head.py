"""What all kinds of head share in training."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax.distill.settings import Settings
from specjax.distill.students.protocol import FINGERPRINT_STRIDE, Parameters, Student, for_decoder
from specjax.draft.pairing import check_shapes
from specjax.errors import OptionError
from specjax.models.heads import Head
from specjax.models.model import Description, Pretrained
from specjax.placement import Placement, fetch


class HeadStudent(Student[Head]):
    """A kind of head adds `design`, `new`, `row_sums` and `export`, and the class's attributes."""

    by_slot = True
    defaults: ClassVar[Mapping[str, object]] = {}
    """The settings that suit a new head better than the usual defaults."""

    def __post_init__(self) -> None:
        """Makes the head this target's, whichever target it was made for."""
        head, target = self.draft, self.target.description
        folder = Path(target.name).expanduser()
        self.target_layers = head.config.features_in(target.config)
        config = replace(
            head.config,
            features=self.target_layers,
            made_for=str(folder.resolve()) if folder.is_dir() else target.name,
            target_fingerprint=target.norm_fingerprint,
        )
        head = replace(fetch(head), placement=Placement.on()) if head.mesh else head
        self.draft = replace(head, description=replace(head.description, config=config))

    @staticmethod
    @abstractmethod
    def design(target: Description, settings: Settings) -> Description:
        """The shape of a new head for a target. It has no `folders`, which marks it as new."""

    @staticmethod
    @abstractmethod
    def new(design: Description, target: Pretrained, seed: int) -> Head:
        """A head of that design. Its tokens and output rows stand in until there is data."""

    @property
    def shortlist_size(self) -> int | None:
        return None if self.draft.description.folders else len(self.draft.tokens)

    @staticmethod
    def check(draft: Description, target: Description, settings: Settings) -> None:
        check_shapes(target, draft)
        writes = settings.data in ("draft", "mix")
        faults = {
            "cannot be cut, so leave out layers": settings.layers,
            "keeps its tokens, so leave out vocab": settings.vocab and draft.folders,
            'is trained whole, so part must be "all"': settings.part != "all",
            "cannot draft its own data, so leave out speculate": settings.speculate,
            "cannot write without its target, so data must be target or text": writes,
        }
        for fault, found in faults.items():
            if found:
                raise OptionError(f"The draft, {draft.name}, {fault}.")

    @staticmethod
    def fingerprint(draft: Head) -> str:
        """A new head's weights are left out, since their rounding depends on the machine."""
        digest = hashlib.sha256(f"{draft.config.essentials}{draft.dtype}".encode())
        for name in sorted(draft.weights) if draft.description.folders else ():
            digest.update(np.asarray(ops.unpack(draft.weights[name], FINGERPRINT_STRIDE)).data)
        return digest.hexdigest()[:16]

    def initial_parameters(self, shortlist: np.ndarray | None) -> Parameters:
        """The embedding is frozen. So are a new head's output rows, which are the target's."""
        head, target = self.draft, self.target
        weights = {name: ops.unpack(weight) for name, weight in head.weights.items()}
        own = weights.pop("embedding.weight", None)
        embedding = target.unpacked("embedding.weight") if own is None else own
        frozen = {"embedding.weight": jnp.asarray(embedding, head.dtype)}
        if shortlist is not None:
            del weights["head.weight"]
            frozen["head.weight"] = jnp.asarray(target.unpacked(target.config.head_name)[shortlist])
        tokens = jnp.array(head.tokens if shortlist is None else shortlist)
        return Parameters(weights, tokens, frozen)

    def to_draft(self, parameters: Parameters) -> Head:
        head, given = self.draft, parameters.weights | (parameters.frozen or {})
        held = {name: for_decoder(given[name], head.backend, head.dtype) for name in head.weights}
        return replace(head, weights=held, tokens=jnp.array(parameters.shortlist))
