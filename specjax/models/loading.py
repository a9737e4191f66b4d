"""From a checkpoint to a model on the device."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax import ops
from specjax.errors import ModelError, OptionError
from specjax.machine import allocating, require_memory
from specjax.mesh import MeshLike
from specjax.models.checkpoint import Checkpoint
from specjax.models.config import Config, HeadConfig
from specjax.models.heads import Head
from specjax.models.model import Description, Pretrained, Shortlist
from specjax.models.quantized.holding import hold
from specjax.models.sharding import Layout
from specjax.models.shortlist import read_head_tokens, read_shortlist
from specjax.models.tensors import DTYPES
from specjax.ops import fused
from specjax.ops.formats import FORMATS
from specjax.ops.linear import dtype_in_memory
from specjax.ops.native import choose_backend
from specjax.ops.packed import Arena
from specjax.ops.ring import ring_size
from specjax.ops.weights import Quantized
from specjax.placement import Placement
from specjax.waiting import waiting_for

_SMALLER = "Use a smaller model, int8 or int4 weights (quantize=, --quantize), or a mesh."
_BY_TOKEN = "embedding", "layer_embedding", "head", "shortlist", "predecessors", "successors"
_NEVER_ROUNDED = "positions", "router", "shared_gate", "rates", "context"
"""These are small, and an error in one is not averaged away: it can choose another expert. A block
drafter's context comes from raw states, whose scales differ too much to share one in a row."""


def load(
    name: str | Path,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    backend: str | None = None,
    mesh: MeshLike = None,
    replicate: bool = False,
    attention: str | None = None,
) -> Pretrained | Any:  # `Any` stands for a `Head`, so that a caller need not rule one out
    """Loads a model and its tokenizer, or a head that drafts from a target's hidden states.

    The config, the tensors' names and shapes, and the free memory are checked before any weight is
    read. The weights are then read one matrix at a time.

    Args:
        name: A Hugging Face hub id, or a folder with config.json and safetensors. A PEFT LoRA
            adapter is merged into its base. Matrices that were published quantised stay so.
        dtype: "float32", "bfloat16" or "float16". By default the checkpoint's own.
        quantize: The format to round the matrices to. "int8" is 8 bits, with a scale for each
            output. "int4" is 4.5 bits, with a factor for each 16 weights, and leaves the embedding
            and the output head at int8.
        revision: A branch, tag or commit on the hub.
        backend: "jax" for plain arrays, which can be differentiated and exported; "native" for the
            CPU kernels. By default the kernels on a CPU where they were built, and else "jax".
        mesh: A `jax.sharding.Mesh` or its sizes, such as "data=2,model=4". The model is split over
            "model", and a batch over "data".
        replicate: Put the whole model on each device of the mesh, as suits a small draft.
            A head always is.
        attention: "xla", or a fused kernel: "cudnn" on a GPU or "pallas" on a TPU. By default the
            kernel, if it suits the model and passes a check on the device. "pallas" cannot be
            differentiated. "hopper" is specjax's own kernel for a round on one H100 or H200.

    Returns:
        A `Pretrained`, which can be a target or a draft. A head's checkpoint gives a `Head`, which
        can only be a draft. Both are pytrees whose leaves are the weights.

    Raises:
        ModelError: If the checkpoint cannot be found, is damaged or unsupported, or does not fit in
            memory.
        OptionError: If an argument is not valid, or does not suit the model or the machine.

    Examples:
        >>> import specjax
        >>> model = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="int8")
        >>> model
        <HuggingFaceTB/SmolLM2-135M-Instruct: int8 on ...>
        >>> model.tokenizer.decode(model.tokenizer.encode("Hello"))
        'Hello'
    """
    storage = Storage.choose(dtype, quantize, backend, mesh, replicate, attention)
    checkpoint = Checkpoint.open(name, revision)
    if checkpoint.description.is_head:
        storage = replace(storage, placement=storage.placement.replicated())
    return read_model(checkpoint, storage)


@dataclass(frozen=True)
class Storage:
    """How a model is to be held in memory."""

    dtype: str | None
    quantize: str | None
    backend: str
    placement: Placement = field(default_factory=Placement.on)
    attention: str | None = None

    @classmethod
    def choose(
        cls,
        dtype: DTypeLike | None,
        quantize: str | None,
        backend: str | None,
        mesh: MeshLike = None,
        replicate: bool = False,
        attention: str | None = None,
    ) -> "Storage":
        """Checks the arguments of `load`."""
        if quantize not in (None, *FORMATS):
            names = ", ".join(map(repr, FORMATS))
            raise OptionError(f"quantize must be {names} or None, not {quantize!r}.")
        if attention not in (None, "xla", *fused.KERNELS):
            raise OptionError(f"attention must be xla, pallas, cudnn or hopper, not {attention!r}.")
        placement = Placement.on(mesh, replicate)
        if placement.mesh and attention == "hopper":
            raise OptionError("hopper attention runs on one device, and not on a mesh. Use cudnn.")
        if placement.mesh or attention:
            if backend not in (None, "auto", "jax"):
                raise OptionError(f"A mesh or a choice of attention needs jax, not {backend!r}.")
            backend = "jax"
        name = None if dtype is None else _dtype_name(dtype)
        return cls(name, quantize, choose_backend(backend), placement, attention)

    @property
    def layout(self) -> Layout | None:
        return Layout.of(self.placement)

    def format_of(self, matrix: str) -> type[Quantized] | None:
        """What the matrix of this name is rounded to."""
        if self.quantize is None or matrix.split(".")[-2] in _NEVER_ROUNDED:
            return None
        kind = FORMATS[self.quantize]
        return kind.for_vocabulary() if matrix.split(".")[-2] in _BY_TOKEN else kind

    def convert(
        self, config: Config, dtype: str, arena: Arena, name: str, *blocks: np.ndarray
    ) -> ops.Weight:
        """Copies a tensor's blocks of rows to where it is held. Vectors are held in float32."""
        vector, layout = blocks[0].ndim == 1, self.layout
        quantize = None if vector else self.format_of(name)
        if layout:
            weight = layout.read(config, name, blocks, np.float32 if vector else dtype)
            if quantize:
                return layout.quantize(name, weight, quantize)
            return weight.astype(dtype_in_memory(weight.dtype, "jax", self.placement.platform))
        if vector:
            return jax.device_put(np.concatenate(blocks).astype(np.float32))
        rows = [block.astype(dtype, copy=False) for block in blocks]
        return ops.prepare(rows, self.backend, quantize, arena)

    def attention_shape(self, config: Config, dtype: str) -> fused.Shape:
        """The model's attention as one device sees it, in the layer with the widest heads."""
        shards = self.placement.shards
        config = max(map(config.of_layer, range(config.layers)), key=lambda own: own.head_size)
        heads = config.heads // shards, max(1, config.kv_heads // shards)
        windows = tuple(dict.fromkeys(config.windows or [None]))
        return fused.Shape(
            *heads, config.head_size, dtype, config.attention_cap, windows, config.sinks
        )

    def fused_attention(self, model: Description, dtype: str) -> str | None:
        """The kernel that was asked for, or the platform's own if it suits the model and works."""
        shape, hosts = self.attention_shape(model.config, dtype), self.placement.hosts
        found = hosts.each(fused.choose, self.attention, shape, self.placement.device, model.name)
        return found[0] if all(found) else None

    def size(self, checkpoint: Checkpoint, tokens: int) -> int:
        """Bytes that the weights will take on a device, with a cache of so many tokens."""
        dtype, config = self.dtype or checkpoint.dtype, checkpoint.description.config
        held = dtype_in_memory(dtype, self.backend, self.placement.platform)
        weights = 0
        for name, source in checkpoint.sources.items():
            bits = kind.bits if (kind := self.format_of(name)) else 8 * held.itemsize
            bits = checkpoint.coded_bits(name, source) or bits
            shards = self.placement.shards if self.layout and any(self.layout.axes(name)) else 1
            weights += int(sum(map(math.prod, source.parts.values())) * bits / 8 / shards)
        tokens, cached = min(tokens, config.context_length), 0
        for layer in config.layers_with_keys:
            own, window = config.of_layer(layer), config.window(layer)
            features = 2 * math.ceil(own.kv_heads / self.placement.shards) * own.head_size
            cached += features * (min(tokens, ring_size(window)) if window else tokens)
        return weights + cached * jnp.dtype(dtype).itemsize


def require_room(*models: tuple[Checkpoint, Storage], tokens: int = 0) -> None:
    """Refuses models that do not suit their mesh, or that do not fit in memory together.

    Each is counted with a cache of so many `tokens`.
    """
    for checkpoint, storage in models:
        if storage.layout:
            storage.layout.check(checkpoint.description.config, checkpoint.description.name)
    require_memory(
        sum(storage.size(checkpoint, tokens) for checkpoint, storage in models),
        " and ".join(checkpoint.description.name for checkpoint, _ in models),
        _SMALLER
        + (f" This includes caches for {tokens} tokens of prompt and budget." if tokens else ""),
        models[0][1].placement.device if models else None,
    )


def read_model(checkpoint: Checkpoint, storage: Storage) -> Pretrained | Any:
    """Downloads the weights if need be, and reads them one matrix at a time."""
    with allocating(checkpoint.description.name, _SMALLER):
        return _read_model(checkpoint, storage)


def _read_model(checkpoint: Checkpoint, storage: Storage) -> Pretrained | Any:
    placement, hosts = storage.placement, storage.placement.hosts
    hosts.each(require_room, (checkpoint, storage))
    kept = read_shortlist(checkpoint.description)
    checkpoint = checkpoint.fetched()
    hosts.require_alike("models or meshes", lambda: (checkpoint.fingerprint(), repr(storage)))
    dtype, arena = storage.dtype or checkpoint.dtype, Arena(storage.size(checkpoint, 0))
    config = checkpoint.description.config
    attention = storage.fused_attention(checkpoint.description, dtype)
    if storage.quantize:
        hosts.each(FORMATS[storage.quantize].check_device, placement.device)

    convert = functools.partial(storage.convert, config, dtype, arena)
    sources = checkpoint.sources

    def read(name: str) -> ops.Weight:
        if parts := checkpoint.coded_parts(sources[name]):
            return hold(name, parts, config, storage.backend, storage.layout, arena)
        return convert(name, *checkpoint.blocks(sources[name]))

    with waiting_for("Reading the weights"):
        weights = {name: read(name) for name in sources}
    held = storage.backend, dtype, storage.quantize
    if isinstance(config, HeadConfig):
        tokens = placement.put(jnp.asarray(read_head_tokens(checkpoint, config.draft_vocab)))
        return Head(weights, checkpoint.description, *held, placement, attention, tokens=tokens)
    model = Pretrained.build(checkpoint.description, weights, *held)
    model = replace(model, placement=placement, attention=attention)
    if kept is None:
        return model
    if checkpoint.coded_parts(sources[config.head_name]):
        raise ModelError(
            f"{model.name} has a quantised head, so it cannot take a draft_vocab.json."
        )
    head = convert("shortlist.weight", checkpoint.blocks(sources[config.head_name])[0][kept])
    return replace(model, shortlist=Shortlist(placement.put(jnp.asarray(kept)), head))


def _dtype_name(dtype: DTypeLike) -> str:
    with suppress(TypeError, ValueError):
        if (name := jnp.dtype(dtype).name) in DTYPES.values():
            return name
    raise OptionError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}.")
