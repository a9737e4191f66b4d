"""The model that `load` returns."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree

from specjax import ops
from specjax.errors import ModelError
from specjax.models.config import Config, HeadConfig
from specjax.models.decoder import Cache, Decoder, Weights
from specjax.models.sharding import Layout
from specjax.placement import Placement, fetch
from specjax.text.tokenizer import Tokenizer

_BLOCK = 8192
"""Rows of a sharded matrix that are gathered at once."""


class Output(NamedTuple):
    """What a model makes of a block."""

    logits: Float[Array, "batch tokens vocab"]
    hidden: tuple[Float[Array, "batch tokens width"], ...]
    """The hidden states that were asked for."""
    cache: PyTree


@dataclass(frozen=True)
class Description:
    """What is known of a checkpoint before its weights are read.

    Where it came from takes no part in equality, so checkpoints of one shape share their programs.
    """

    name: str = field(compare=False)
    config: Config
    tokenizer: Tokenizer | None
    stop_tokens: tuple[int, ...]
    folders: tuple[Path, ...] = field(compare=False)
    """The checkpoint's, and then its adapter's if it has one."""
    norm_fingerprint: str | None = field(default=None, compare=False)
    """Once the weights are on disk: a digest of the final norm, by which a head knows its target.
    Neither a precision nor a LoRA changes it."""

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def is_head(self) -> bool:
        return isinstance(self.config, HeadConfig)

    def require_model(self) -> None:
        if isinstance(self.config, HeadConfig):
            raise ModelError(
                f"{self.name} is {self.config.title}: it can be a draft, but no target."
            )

    require_whole = require_model


class Loaded:
    """What models and heads share."""

    weights: dict[str, Any]
    description: Description
    placement: Placement

    def __post_init__(self) -> None:
        object.__setattr__(self, "placement", self.placement.following(self.weights))

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def mesh(self) -> Mesh | None:
        return self.placement.mesh

    @property
    def platform(self) -> str:
        return self.placement.platform


class Shortlist(NamedTuple):
    """The only tokens that a model proposes when it drafts, and their rows of its head."""

    tokens: Int[Array, " kept"]
    head: ops.Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Pretrained(Loaded):
    """A loaded checkpoint: a `Model` whose leaves are its weights, with its tokenizer.

    The NNX module is split once, here, so that passing a model to `jax.jit` walks no object graph.
    """

    weights: dict[str, Any]
    graph: nnx.GraphDef = field(metadata={"static": True})
    description: Description = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})
    """"jax", or the instruction set of the CPU kernels."""
    dtype: str = field(metadata={"static": True})
    quantize: str | None = field(metadata={"static": True})
    shortlist: Shortlist | None = None
    placement: Placement = field(default_factory=Placement.on, metadata={"static": True})
    attention: str | None = field(default=None, metadata={"static": True})
    """"cudnn" or "pallas", for an accelerator's fused kernel."""

    rewinds = True
    """The cache is indexed by position, so it can go back to any earlier length."""

    @classmethod
    def build(
        cls,
        description: Description,
        weights: Weights,
        backend: str,
        dtype: str,
        quantize: str | None = None,
    ) -> "Pretrained":
        """From weights under the decoder's own names."""
        graph, state = nnx.split(Decoder(description.config, weights))
        return cls(nnx.to_pure_dict(state), graph, description, backend, dtype, quantize)

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.description.tokenizer

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.description.stop_tokens

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def layout(self) -> Layout | None:
        return Layout.of(self.placement)

    @property
    def accepts_row_views(self) -> bool:
        """Whether a prompt can be read through a view of one row of a batch's cache."""
        return self.mesh is None

    def unpacked(self, name: str, stride: int = 1) -> np.ndarray:
        """A vector, or every `stride`-th row of a matrix, in float32 and the checkpoint's order."""
        weight = self.tensors()[name]
        if self.layout is None or self.layout.shards == 1:
            return np.asarray(ops.unpack(weight, stride))
        places = self.layout.places(self.config, name, weight.shape[0])
        if len(weight.shape) == 1:
            return np.asarray(fetch(weight))[places]
        ids = places[::stride]
        blocks = np.split(ids, range(_BLOCK, len(ids), _BLOCK))
        return np.concatenate([fetch(_take_rows(weight, block)) for block in blocks])

    def tensors(self) -> dict[str, ops.Weight]:
        """The weights under the decoder's own names, as `build` takes them."""
        flat = traverse_util.flatten_dict(self.weights)
        return {".".join(map(str, path)): weight for path, weight in flat.items()}

    def module(self) -> Decoder:
        """The Flax module, over these weights."""
        return nnx.merge(self.graph, self.weights)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache for `capacity` positions in each of `batch` rows."""
        empty = empty_cache if self.layout is None else _empty_cache_on_mesh
        kernel = self.attention or self.backend
        return empty(self.config, self.placement, batch, capacity, self.dtype, kernel)

    def read_block(self, block: ops.Block, cache: Cache, layers: tuple[int, ...] = ()) -> Output:
        """One pass, with the hidden states that enter some `layers`."""
        logits, hidden, cache = self.with_hidden(block.tokens, block.positions, cache)
        return Output(logits, tuple(hidden[layer] for layer in layers), cache)

    def commit_block(self, cache: Cache, kept: ops.Block) -> Cache:
        """The cache as if only the kept tokens of the last pass had been read."""
        return cache

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        cache: Cache,
    ) -> tuple[Float[Array, "batch tokens vocab"], Cache]:
        """Float32 logits for the token after each one, and the cache with these tokens in it."""
        logits, _, cache = self.with_hidden(tokens, positions, cache)
        return logits, cache

    def with_hidden(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        cache: Cache,
        head: ops.Weight | None = None,
    ) -> tuple[Float[Array, "batch tokens vocab"], list[Array], Cache]:
        """The same call, also giving each layer's input and the last layer's output.

        `head` is some rows of the output head, to use in its place.
        """
        if self.layout is None:
            return self._forward(self.weights, head, tokens, positions, cache)
        return _forward_on_mesh(self, head, tokens, positions, cache)

    def _forward(
        self, weights: Any, head: ops.Weight | None, tokens: Array, positions: Array, cache: Cache
    ) -> tuple[Array, list[Array], Cache]:
        decoder, inputs = nnx.merge(self.graph, weights), (tokens, positions)
        hidden, cache = decoder(*(_in_eights(*inputs) if self.platform == "gpu" else inputs), cache)
        hidden = [x[:, : tokens.shape[1]] for x in hidden]
        return decoder.logits(hidden[-1], positions < ops.PADDING, head), hidden, cache

    def __repr__(self) -> str:
        spread = (
            "".join(f", {n}={size}" for n, size in self.mesh.shape.items()) if self.mesh else ""
        )
        return f"<{self.name}: {self.quantize or self.dtype} on {self.backend}{spread}>"


def _in_eights(tokens: Array, positions: Array) -> tuple[Array, Array]:
    """Pads a small batch to a multiple of 8 tokens. On a GPU, XLA would otherwise pad the rows of
    each product, which takes five more kernels a layer."""
    batch, width = tokens.shape
    more = (0, 0), (0, -width % (8 // math.gcd(batch, 8)) if batch < 8 else 0)
    return jnp.pad(tokens, more), jnp.pad(positions, more, constant_values=ops.PADDING)


def empty_cache(
    config: Config, placement: Placement, batch: int, capacity: int, dtype: str, kernel: str
) -> Cache:
    shape = batch, max(config.kv_heads, placement.shards), capacity, config.head_size
    kind = dtype, kernel, placement.platform, placement.shards
    *inner, last = (ops.empty_cache(*shape, *kind) for _ in range(config.layers))
    return placement.by_rows((*map(ops.inner_layer, inner), last))


_empty_cache_on_mesh = jax.jit(empty_cache, static_argnums=range(6))
_take_rows = jax.jit(ops.take_rows)


@jax.jit
def _forward_on_mesh(model: Pretrained, head: ops.Weight | None, *inputs: Any) -> Any:
    assert model.layout is not None
    return model.layout.run(model.config, model._forward, model.weights, head, *inputs)
