"""DFlash or DSpark as the student. The embedding and the output head are not trained."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from specjax import ops
from specjax.distill.adapters import Frozen
from specjax.distill.data.packing import Batch
from specjax.distill.data.shard import Sample
from specjax.distill.objective import Objective, Sums, columns_of
from specjax.distill.settings import MOST_SLOTS, Settings
from specjax.distill.students import block_start
from specjax.distill.students.block_loss import (
    ROWS,
    WHITENING,
    Drafting,
    drawn_anchors,
    every_anchor,
)
from specjax.distill.students.head import HeadStudent, vocabulary_tensors
from specjax.distill.students.protocol import Parameters, Samples, Tensors, for_checkpoint
from specjax.errors import ModelError, OptionError
from specjax.files import read_json, write_json
from specjax.machine import default_device
from specjax.models.config import RotaryTable
from specjax.models.families.blocks import SPECULATORS, speculators_fields
from specjax.models.heads import Head
from specjax.models.heads.dflash import DflashConfig
from specjax.models.model import Description, Pretrained

_CPU_SIZES, _ACCELERATOR_SIZES = (112, 5), (256, 7)
"""The anchors in a row, about half or all of its response tokens; and a new drafter's drafts."""
_BORROWED = "embedding.weight", "head.weight"
_USUAL_WEIGHT = 0.03
"""The size of an exported context's weights. Usual rates would ruin smaller ones in fine-tuning."""
_RATES = {"qkv.weight": 0.3, "confidence.weight": 0.3, "context.weight": 0.5}
_SMALL_RATE = 3.0
"""Each weight's rate over the run's. Queries learn slowly so that heads keep their aim, and a sum
of all features moves fast enough anyway. Norms, biases and the Markov head have the last."""


class BlockStudent(HeadStudent):
    """It is exported in the format of the `speculators` package."""

    library = "speculators"
    usage = "load it with `speculators` or vLLM. It is a block drafter."

    design = staticmethod(block_start.design)
    _rows: np.ndarray | None = None

    @staticmethod
    def defaults(given: Description | None) -> dict[str, object]:
        """Total variation's gradient is faint where acceptance is low, so a new one has KL."""
        anchors, drafts = _CPU_SIZES if default_device().platform == "cpu" else _ACCELERATOR_SIZES
        if given is None:
            return {"loss": "kl", "learning_rate": 1.2e-3, "unroll": drafts, "anchors": anchors}
        config = _config(given.config)
        loss = "dspark" if config.method == "dspark" else "kl"
        return {"loss": loss, "unroll": min(config.drafts, MOST_SLOTS), "anchors": anchors}

    @staticmethod
    def new(design: Description, target: Pretrained, seed: int) -> Head:
        weights = block_start.noise(_config(design.config), target, seed)
        return HeadStudent.holding(weights, design, target)

    @staticmethod
    def check(draft: Description, target: Description, settings: Settings) -> None:
        HeadStudent.check(draft, target, settings)
        config = _config(draft.config)
        if settings.unroll > config.drafts:
            raise OptionError(f"unroll must be at most the {config.drafts} drafts of {draft.name}.")
        sliding = tuple(i for i in range(config.layers) if config.window(i))
        obstacles = {
            "scales its embeddings or logits": {config.embedding_scale, config.logit_scale} != {1},
            "caps its logits": config.logit_cap,
            "has causal layers with no window": config.causal_layers not in ((), sliding),
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            raise ModelError(
                f"{draft.name} {obstacle}, which the format of `speculators` cannot say. It can "
                "draft, but cannot be fine-tuned."
            )

    @staticmethod
    def relative_rate(name: str, weight: Array) -> float:
        is_small = weight.ndim == 1 or not name.startswith("layers.")
        return _RATES.get(".".join(name.split(".")[-2:]), _SMALL_RATE if is_small else 1.0)

    def initial_parameters(self, shortlist: np.ndarray | None) -> Parameters:
        """A new Markov head has a row for each token that it drafts, and one for all the others."""
        config = _config(self.draft.config)
        weights = {n: ops.unpack(w) for n, w in self.draft.weights.items() if n not in _BORROWED}
        if shortlist is None:
            return Parameters(weights, jnp.array(self.draft.tokens))
        if self._trains_context:
            frozen = {WHITENING: jnp.stack([jnp.eye(config.width)] * len(self.target_layers))}
        else:
            frozen = {"context.weight": weights.pop("context.weight")}
        if config.markov_rank:
            rows = len(shortlist) + 1
            weights["predecessors.weight"] = jnp.zeros((rows, config.markov_rank))
            frozen[ROWS] = columns_of(shortlist, np.arange(config.vocab_size)) % rows
        return Parameters(weights, jnp.array(shortlist), frozen)

    def fitted(
        self, parameters: Parameters, texts: Sequence[Sample], scored: Samples
    ) -> Parameters:
        config, kept = _config(self.draft.config), np.asarray(parameters.shortlist)
        weights = {name: np.array(weight) for name, weight in parameters.weights.items()}
        whitening = block_start.fit(weights, config, self.target, kept, texts, scored)
        if self._trains_context:
            frozen = {WHITENING: whitening}
        else:
            frozen = {"context.weight": _for_raw_states(weights.pop("context.weight"), whitening)}
        found = Parameters(weights, parameters.shortlist, (parameters.frozen or {}) | frozen)  # type: ignore[arg-type]
        # Each host's axes may differ in their signs, so all take the first one's.
        return jax.tree.map(jnp.asarray, self.target.placement.hosts.broadcast(found))

    @property
    def _trains_context(self) -> bool:
        """In a run as short as a CPU's, training gains nothing on the matrix that was fitted."""
        return self.target.platform != "cpu"

    def fixed_weights(self, shortlist: np.ndarray | None) -> dict[str, PyTree]:
        """Every host calls this, so it also gathers a sharded target's rows for the export."""
        target, own, kept = self.target, self._own_matrices(), np.asarray(shortlist)
        if (head := own.get("head.weight")) is None:
            head = self._rows = self._rows_of_target(kept)
        if (embedding := own.get("embedding.weight")) is None:
            embedding = target.unpacked("embedding.weight")
        fixed: dict[str, PyTree] = {
            "embedding.weight": embedding.astype(jnp.dtype(self.draft.dtype))
        }
        if target.backend == "jax":
            fixed["head.weight"] = head.astype(jnp.dtype(self.settings.compute_dtype))
        else:
            fixed["head.weight"] = Frozen.of(head, target.backend)
        return target.placement.put(fixed) if target.mesh else jax.device_put(fixed)

    def fixed_for(self, target: Pretrained, fixed: dict[str, PyTree] | None) -> dict[str, PyTree]:
        return replace(self, target=target).fixed_weights(np.asarray(self.draft.tokens))

    @staticmethod
    def row_sums(objective: Objective, parameters: Parameters, batch: Batch) -> Sums:
        """A batch with no `draws` is held out, and every token of its responses is an anchor."""
        drafting, tokens = Drafting.of(objective, parameters, batch), batch.response.sum(1)
        measure = every_anchor if batch.draws is None else drawn_anchors
        loss, overlap, verified = measure(drafting)
        return Sums(loss * tokens, tokens, overlap, verified)

    def to_draft(self, parameters: Parameters) -> Head:
        whole = parameters._replace(weights=self._whole(parameters), frozen=None)
        return super().to_draft(whole)

    def export(self, folder: Path, parameters: Parameters) -> Tensors:
        config, dtype = _config(self.draft.config), self.draft.dtype
        fields = speculators_fields(config, self.target_architectures)
        if isinstance(config.rotary, RotaryTable):
            fields["transformer_layer_config"] |= self._given_rotary()
        write_json(folder / "config.json", fields | {"dtype": dtype})
        tensors = for_checkpoint(self._whole(parameters), SPECULATORS, config, dtype)
        return tensors | vocabulary_tensors(np.array(parameters.shortlist), config.vocab_size)

    def _given_rotary(self) -> dict[str, Any]:
        """The fields of a scaling such as YaRN, of which the config keeps only the frequencies."""
        fields = read_json(self.draft.description.folders[0] / "config.json")
        layer = fields.get("transformer_layer_config", fields)
        return {name: x for name, x in layer.items() if "rope_" in name or "position_" in name}

    def _whole(self, parameters: Parameters) -> dict[str, PyTree]:
        """All the weights that the drafter holds, as decoding reads them."""
        config, kept = _config(self.draft.config), np.asarray(parameters.shortlist)
        weights = jax.tree.map(np.asarray, parameters.weights | (parameters.frozen or {}))
        if WHITENING in weights:
            weights["context.weight"] = _for_raw_states(
                weights["context.weight"], weights[WHITENING]
            )
        if ROWS in weights:
            weights["predecessors.weight"] = weights["predecessors.weight"][weights[ROWS]]
        weights |= self._own_matrices()
        if config.own_head and "head.weight" not in weights:
            weights["head.weight"] = (
                self._rows_of_target(kept) if self._rows is None else self._rows
            )
        return weights

    def _own_matrices(self) -> Tensors:
        """The embedding and the output head, where a given drafter brought copies of them."""
        names = _BORROWED if self.draft.description.folders else ()
        return {n: np.array(ops.unpack(w)) for n, w in self.draft.weights.items() if n in names}

    def _rows_of_target(self, kept: np.ndarray) -> np.ndarray:
        return self.target.unpacked(self.target.config.head_name).take(kept, 0, mode="clip")


def _for_raw_states(context: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """The context's matrix with the whitening multiplied in. The norm after it undoes any scale."""
    matrix = np.hstack(list(map(np.matmul, np.split(context, len(whitening), 1), whitening)))
    return matrix * (_USUAL_WEIGHT / np.median(np.abs(matrix)))


def _config(config: object) -> DflashConfig:
    assert isinstance(config, DflashConfig)
    return config
