"""From a checkpoint to a model on the device."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax import ops
from specjax.errors import OptionError
from specjax.machine import require_memory
from specjax.models.checkpoint import Checkpoint
from specjax.models.model import Pretrained, Shortlist
from specjax.models.shortlist import read_shortlist
from specjax.models.tensors import DTYPES
from specjax.ops.native import choose_backend
from specjax.ops.weights import Arena, held_as


def load(
    name: str | Path,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    backend: str | None = None,
) -> Pretrained:
    """Loads a model and its tokenizer.

    Args:
        name: A Hugging Face hub id, or a folder with config.json and safetensors. A PEFT LoRA
            adapter is merged into its base.
        dtype: "float32", "bfloat16" or "float16". By default the checkpoint's own.
        quantize: "int8" rounds the matrices to 8 bits.
        revision: A branch, tag or commit on the hub.
        backend: "jax" for plain arrays, which can be differentiated and exported; "native" for the
            CPU kernels. By default the kernels on a CPU where they were built, and else "jax".
    """
    storage = Storage.choose(dtype, quantize, backend)
    return read_model(Checkpoint.open(name, revision), storage)


@dataclass(frozen=True)
class Storage:
    """How a model is to be held in memory."""

    dtype: str | None
    quantize: str | None
    backend: str

    @classmethod
    def choose(
        cls, dtype: DTypeLike | None, quantize: str | None, backend: str | None
    ) -> "Storage":
        """Checks the arguments of `load`."""
        if quantize not in (None, "int8"):
            raise OptionError(f"quantize must be 'int8' or None, not {quantize!r}.")
        return cls(None if dtype is None else _dtype_name(dtype), quantize, choose_backend(backend))

    def size(self, checkpoint: Checkpoint, tokens: int) -> int:
        """Bytes that the checkpoint's weights will take, with a cache of so many tokens."""
        dtype, config = self.dtype or checkpoint.dtype, checkpoint.description.config
        weights = checkpoint.parameters * held_as(self.quantize or dtype, self.backend).itemsize
        cached = 2 * config.layers * config.kv_heads * config.head_size * jnp.dtype(dtype).itemsize
        return weights + cached * min(tokens, config.context_length)


def require_room(*models: tuple[Checkpoint, Storage], tokens: int = 0) -> None:
    """Refuses models that do not fit in memory together, each with a cache of so many tokens."""
    require_memory(
        sum(storage.size(checkpoint, tokens) for checkpoint, storage in models),
        " and ".join(checkpoint.description.name for checkpoint, _ in models),
        "Use a smaller model, or int8 weights (quantize='int8', --quantize int8)."
        + (f" This includes caches for {tokens} tokens of prompt and budget." if tokens else ""),
    )


def read_model(checkpoint: Checkpoint, storage: Storage) -> Pretrained:
    """Downloads the weights if need be, and reads them one matrix at a time."""
    require_room((checkpoint, storage))
    kept = read_shortlist(checkpoint.description)
    checkpoint = checkpoint.fetched()
    dtype, arena = storage.dtype or checkpoint.dtype, Arena()

    def convert(name: str, *blocks: np.ndarray) -> ops.Weight:
        if blocks[0].ndim == 1:
            return jax.device_put(np.concatenate(blocks).astype(np.float32))
        int8 = storage.quantize == "int8" and name != "positions.weight"
        rows = [block.astype(dtype, copy=False) for block in blocks]
        return ops.prepare(rows, storage.backend, int8=int8, arena=arena)

    sources = checkpoint.sources
    weights = {name: convert(name, *checkpoint.blocks(sources[name])) for name in sources}
    model = Pretrained.build(
        checkpoint.description, weights, storage.backend, dtype, storage.quantize
    )
    if kept is None:
        return model
    head = checkpoint.read(sources[model.config.head_name])
    return replace(model, shortlist=Shortlist(jnp.asarray(kept), convert("head", head[kept])))


def _dtype_name(dtype: DTypeLike) -> str:
    try:
        name = jnp.dtype(dtype).name
    except (TypeError, ValueError):
        name = None
    if name not in DTYPES.values():
        raise OptionError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}.")
    return str(name)
