"""What all kinds of head share in training."""

import hashlib
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from specjax import ops
from specjax.distill.settings import Settings
from specjax.distill.students.protocol import (
    FINGERPRINT_STRIDE,
    Parameters,
    Student,
    Tensors,
    for_decoder,
)
from specjax.draft.pairing import check_shapes
from specjax.errors import OptionError
from specjax.files import read_json
from specjax.machine import default_device
from specjax.models.config import HeadConfig
from specjax.models.heads import Head
from specjax.models.model import Description, Pretrained
from specjax.placement import Placement, fetch

_CPU_VOCAB, _ACCELERATOR_VOCAB = 4096, 32000
"""The tokens that a new head drafts. Published heads have 32,000, which is slow on a CPU."""


class HeadStudent(Student[Head]):
    """A kind of head adds `design`, `new`, `row_sums` and `export`, and the class's attributes."""

    by_slot = True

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

    @staticmethod
    def holding(weights: Tensors, design: Description, target: Pretrained) -> Head:
        """A new head with these weights, held as its target's are."""
        assert isinstance(design.config, HeadConfig)
        held = {name: for_decoder(w, target.backend, target.dtype) for name, w in weights.items()}
        tokens = jnp.arange(design.config.draft_vocab, dtype=jnp.int32)
        return Head(held, design, target.backend, target.dtype, tokens=tokens)

    @property
    def target_architectures(self) -> object:
        """As the target's config.json lists them, which the format of `speculators` repeats."""
        theirs = read_json(self.target.description.folders[0] / "config.json")
        return theirs.get("architectures") or []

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


def usual_vocab(target: Description, settings: Settings) -> int:
    usual = _CPU_VOCAB if default_device().platform == "cpu" else _ACCELERATOR_VOCAB
    return settings.vocab or min(usual, target.vocab_size)


def vocabulary_tensors(tokens: np.ndarray, vocab_size: int) -> Tensors:
    """The offsets and the mask of a head's tokens. One that drafts them all has neither."""
    if len(tokens) >= vocab_size:
        return {}
    offsets = tokens.astype(np.int64) - np.arange(len(tokens))
    return {"d2t": offsets, "t2d": np.isin(np.arange(vocab_size), tokens)}


def chance_verified(
    accepted: Float[Array, "length slots"], response: Bool[Array, " length"]
) -> Float[Array, "length slots"]:
    """The chance that the decoder, under `rejection`, verifies a draft for each token in each slot.

    Rounds begin after a rejection, where the text is harder than usual. So a plain mean of the
    acceptance over all tokens would not be the figure that the decoder reports.
    """
    first_slot = jax.nn.one_hot(0, accepted.shape[1])

    def advance(in_slot: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        chances, in_response = token
        kept = in_slot * chances  # after the last slot's draft, the target adds a token of its own
        after = jnp.concatenate([1 - kept.sum(keepdims=True), kept[:-1]])
        return jnp.where(in_response, after, first_slot), in_slot * in_response

    return jax.lax.scan(advance, first_slot, (accepted, response))[1]
