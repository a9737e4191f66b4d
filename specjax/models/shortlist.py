"""A draft's trimmed vocabulary. It lies beside the full head, and applies only when drafting."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.errors import ModelError
from specjax.files import check_version, read_json, write_json
from specjax.models.checkpoint import Checkpoint
from specjax.models.decoder import Cache
from specjax.models.model import Description, Output, Pretrained
from specjax.models.protocol import Model, Wrapper
from specjax.ops import Block
from specjax.pytrees import pytree

FILE = "draft_vocab.json"
FORMAT_VERSION = 1


@pytree
class Trimmed(Wrapper[Pretrained]):
    """A model that gives every token outside its shortlist no probability, and saves their cost."""

    @property
    def why_no_trees(self) -> str | None:
        return self.model.why_no_trees

    def __call__(self, tokens: Array, positions: Array, cache: Cache) -> tuple[Array, Cache]:
        output = self.read_block(Block(tokens, positions), cache)
        return output.logits, output.cache

    def read_block(self, block: Block, cache: Cache) -> Output:
        assert self.model.shortlist is not None
        kept, head = self.model.shortlist
        output = self.model.read_block(block, cache, head=head)
        return output._replace(logits=over_vocabulary(output.logits, kept, self.vocab_size))


def over_vocabulary(logits: Array, kept: Array, vocab_size: int) -> Array:
    """Spreads the logits of the sorted ids `kept` over the vocabulary. All others are -inf."""
    whole = jnp.full((*logits.shape[:-1], vocab_size), -jnp.inf)
    return whole.at[..., kept].set(logits, indices_are_sorted=True, unique_indices=True)


def for_drafting(model: Model) -> Model:
    """The model with its shortlist applied, if it has one."""
    return Trimmed(model) if isinstance(model, Pretrained) and model.shortlist else model


def read_shortlist(description: Description) -> np.ndarray | None:
    """The kept ids in order, if the checkpoint has a list."""
    if not (path := description.folders[-1] / FILE).exists():
        return None
    document = read_json(path)
    check_version(path, document.get("version"), FORMAT_VERSION)
    tokens, vocab = document.get("tokens"), description.vocab_size
    listed = tokens if isinstance(tokens, list) else []
    if not listed or not all(type(token) is int and 0 <= token < vocab for token in listed):
        raise ModelError(f"{path} must list token ids below {vocab}. Delete it to use them all.")
    return np.unique(listed).astype(np.int32)


def read_head_tokens(checkpoint: Checkpoint, count: int) -> np.ndarray:
    """The ids that a head drafts. Its `d2t` holds their offsets, and `t2d` their mask."""
    stored, vocab = {t.name: t for t in checkpoint.stored}, checkpoint.description.vocab_size
    fault = f"The head {checkpoint.description.name} is damaged:"
    tokens, offsets = np.arange(count), stored.get("d2t")
    if offsets and offsets.shape == (count,) and offsets.dtype in ("I32", "I64"):
        tokens += offsets.read()
    elif offsets or count < vocab:
        raise ModelError(f"{fault} it needs a tensor d2t of {count} integers.")
    if (np.diff(tokens, prepend=-1, append=vocab) <= 0).any():
        raise ModelError(f"{fault} its d2t must give rising ids below {vocab}.")
    if (mask := stored.get("t2d")) and not np.array_equal(np.flatnonzero(mask.read()), tokens):
        raise ModelError(f"{fault} its t2d and its d2t give different tokens.")
    return tokens.astype(np.int32)


def write_shortlist(folder: Path, tokens: np.ndarray) -> None:
    write_json(folder / FILE, {"version": FORMAT_VERSION, "tokens": tokens.tolist()})
