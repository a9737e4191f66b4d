"""A whole language model as the student. It is exported as an ordinary Hugging Face folder."""

import hashlib
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from specjax import ops
from specjax.distill import stacks
from specjax.distill.adapters import Frozen
from specjax.distill.data.packing import Batch
from specjax.distill.objective import Labels, Objective, Sums, compare
from specjax.distill.parts import PARTS, Arrays, with_adapters
from specjax.distill.settings import Settings
from specjax.distill.students import protocol
from specjax.distill.students.protocol import Parameters, Student, Tensors
from specjax.draft.pairing import check_pair, respelling_for
from specjax.errors import ModelError, OptionError
from specjax.models.decoder import Decoder
from specjax.models.model import Description, Pretrained, Shortlist
from specjax.models.naming import HEAD
from specjax.models.saving import write_description
from specjax.ops import fused
from specjax.ops.flash_segments import fastest_segments
from specjax.ops.pointwise import apply
from specjax.placement import fetch
from specjax.text.respelling import NONE, Respelling


class ModelStudent(Student[Pretrained]):
    """It drafts every slot alike, so it trains as any language model does."""

    shares_openings = True
    library = "transformers"
    usage = (
        "load it in transformers as an `assistant_model`.\n"
        "If there is a `draft_vocab.json`, the figure is with its tokens; only specjax applies it."
    )

    def __post_init__(self) -> None:
        if (draft := self.draft).mesh is not None:
            self.draft = self._copy(draft)

    @staticmethod
    def check(draft: Description, target: Description, settings: Settings) -> None:
        if settings.unroll != Settings.unroll:
            raise OptionError(f"unroll is for a head, and {draft.name} is a model.")
        obstacles = {
            "experts": draft.config.experts,
            "recurrent layers": draft.config.recurrent,
            "layers with different heads": draft.config.overrides,
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            raise ModelError(
                f"{draft.name} has {obstacle}, so it can draft but cannot be trained. Train a "
                "head, or a model without them."
            )
        check_pair(target, draft)

    @staticmethod
    def fingerprint(draft: Pretrained) -> str:
        """A digest of the config, the tokenizer and the weights, in whatever format they are held.

        It reads a sample of the rows of each layer's matrices, but all of the embeddings, since
        added tokens change only a few of their rows.
        """
        assert draft.tokenizer is not None
        stops = draft.description.configured_stops
        outline = f"{draft.config.essentials}{stops}{draft.dtype}{draft.quantize}"
        digest = hashlib.sha256(outline.encode() + draft.tokenizer.digest)
        for name in sorted(draft.tensors()):
            stride = protocol.FINGERPRINT_STRIDE if name.startswith("layers.") else 1
            digest.update(draft.unpacked(name, stride).data)
        return digest.hexdigest()[:16]

    def initial_parameters(self, shortlist: np.ndarray | None) -> Parameters:
        if shortlist is None:  # a draft that was trimmed stays so
            shortlist = self._given_shortlist()
        part, config = PARTS[self.settings.part], self.draft.config
        weights = part.initial(config, self._given_weights(), self.settings.seed)
        return Parameters(weights, None if shortlist is None else jnp.asarray(shortlist))

    def fixed_weights(self, shortlist: np.ndarray | None) -> dict[str, PyTree] | None:
        """All that the part leaves out. The head is apart from the embedding, and is trimmed."""
        part, config = PARTS[self.settings.part], self.draft.config
        if part.embeddings:
            return None
        given = self._given_weights()
        given["head.weight"] = given[config.head_name][
            slice(None) if shortlist is None else shortlist
        ]
        fixed = {n: self._fixed(n, w) for n, w in given.items() if not part.trains(config, n, w)}
        fixed = stacks.stacked(fixed, part.runs(config), np.stack)
        return self.target.placement.put(fixed) if self.target.mesh else jax.device_put(fixed)

    @staticmethod
    def row_sums(objective: Objective, parameters: Parameters, batch: Batch) -> Sums:
        config, kept, part = objective.config, parameters.shortlist, PARTS[objective.part]
        runs, block = part.runs(config), ops.Block(batch.tokens, batch.positions)
        weights = with_adapters(
            stacks.stacked(parameters.weights, runs) | (parameters.frozen or {})
        )
        ends = Decoder(config.with_layers([]), weights)
        sizes = config.kv_heads, config.head_size, objective.dtype
        heads = fused.Shape(config.heads, *sizes, config.attention_cap, sinks=config.sinks)
        segments = fastest_segments(heads, objective.placement.device)(batch.segments, *sizes)
        x = ends.embed(block)
        x = stacks.through_layers(config, weights, runs, x, block, segments, objective.remat)
        head = weights[config.head_name if part.embeddings else "head.weight"]
        head = head[kept] if part.embeddings and kept is not None else head
        x = config.logit_scale * apply(ends.norm.operation(config), x)
        labels = Labels.of(batch, kept)
        found, tokens = compare(objective, x, head, part.embeddings, labels), batch.response.sum(1)
        overlap, verified = found.alpha.sum(1), tokens.astype(jnp.float32)
        loss = jnp.full(len(tokens), found.loss / len(tokens))
        return Sums(loss, tokens, overlap[:, None], verified[:, None])

    def to_draft(self, parameters: Parameters) -> Pretrained:
        return self._build(self._whole(parameters), parameters.shortlist, self.description)

    def over_target_tokens(self) -> Pretrained:
        if respelling_for(self.target, self.draft) is None:
            return self.draft
        return self._build(self._given_weights(), self._given_shortlist(), self.description)

    def as_decoded(self, draft: Pretrained) -> Pretrained:
        """The command line decodes with an int8 draft wherever it has the CPU kernels."""
        return draft if self.target.backend == "jax" else self._copy(draft, "int8")

    def export(self, folder: Path, parameters: Parameters) -> Tensors:
        config, dtype, shortlist = self.description.config, self.draft.dtype, parameters.shortlist
        tokens_from = self.target.description.folders
        family = write_description(folder, self.description, dtype, tokens_from, shortlist)
        weights = self._whole(parameters)
        tensors = protocol.for_checkpoint(weights, family, config, dtype)
        if not config.tied:
            tensors[HEAD] = np.asarray(weights["head.weight"]).astype(jnp.dtype(dtype))
        return tensors

    def _given_shortlist(self) -> np.ndarray | None:
        """In the target's ids."""
        if self.draft.shortlist is None:
            return None
        own = np.asarray(self.draft.shortlist.tokens)
        if table := respelling_for(self.target, self.draft):
            return np.flatnonzero(np.isin(table.twins, own)).astype(np.int32)
        return own[own < self.target.vocab_size]

    def _given_weights(self) -> Arrays:
        """On the host, with an embedding for each of the target's tokens.

        A token that was only added starts as the mean of all.
        """
        draft, vocab_size = self.draft, self.target.vocab_size
        weights = {name: draft.unpacked(name) for name in draft.tensors()}
        table = respelling_for(self.target, draft)
        for name in {"embedding.weight", draft.config.head_name}:
            if table is not None:
                weights[name] = _respelt_rows(weights[name], table)
            if len(rows := weights[name][:vocab_size]) < vocab_size:
                rows = np.concatenate([rows, np.tile(rows.mean(0), (vocab_size - len(rows), 1))])
            weights[name] = rows
        return weights

    def _whole(self, parameters: Parameters) -> dict[str, PyTree]:
        if (part := PARTS[self.settings.part]).embeddings:
            return parameters.weights
        return part.merged(self.draft.config, parameters.weights, self._given_weights())

    def _fixed(self, name: str, weight: np.ndarray) -> PyTree:
        is_multiplied = weight.ndim > 1 and name not in ("embedding.weight", "positions.weight")
        if is_multiplied and self.target.backend != "jax":
            return Frozen.of(weight, self.target.backend)
        return weight.astype(jnp.dtype(self.settings.compute_dtype)) if weight.ndim > 1 else weight

    def _copy(self, draft: Pretrained, quantize: str | None = None) -> Pretrained:
        weights = {name: draft.unpacked(name) for name in draft.tensors()}
        kept = fetch(draft.shortlist.tokens) if draft.shortlist else None
        return self._build(weights, kept, draft.description, quantize)

    def _build(
        self, weights: PyTree, kept: PyTree, description: Description, quantize: str | None = None
    ) -> Pretrained:
        storage = self.target.backend, self.draft.dtype, quantize
        held = {name: protocol.for_decoder(w, *storage) for name, w in weights.items()}
        model = Pretrained.build(description, held, *storage)
        if kept is None:
            return model
        head = protocol.for_decoder(weights[model.config.head_name][np.asarray(kept)], *storage)
        return replace(model, shortlist=Shortlist(jnp.array(kept), head))


def _respelt_rows(rows: np.ndarray, table: Respelling) -> np.ndarray:
    """A token that both vocabularies have keeps its row. Any other gets the mean of its pieces'."""
    sums = np.zeros((len(table.pieces), rows.shape[1]), np.float32)
    for column in table.pieces.T:
        sums[column != NONE] += rows[column[column != NONE]]
    return sums / (table.pieces != NONE).sum(-1, keepdims=True, dtype=np.float32)
