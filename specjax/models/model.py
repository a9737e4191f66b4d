"""The model that `load` returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from specjax import ops
from specjax.errors import ModelError
from specjax.mesh import row_specs
from specjax.models.checking import check_weights
from specjax.models.config import Config, HeadConfig
from specjax.models.decoder import Cache, Decoder
from specjax.models.empty import empty_cache
from specjax.models.modules import States, Weights
from specjax.models.naming import Naming
from specjax.models.sharding import Layout
from specjax.ops.block import Block, Positions, Tokens
from specjax.placement import Placement, fetch
from specjax.text.tokenizer import Tokenizer

_GATHERED_ROWS = 8192
"""The rows of a sharded matrix that are gathered at once, so that no device needs room for all."""
_GPU_ROWS = 8
"""On a GPU, XLA pads the rows of each product to a multiple of this, which takes five more kernels
a layer. So a small batch's block is padded once, before the first layer."""

Logits = Float[Array, "batch tokens vocab"]


class Output(NamedTuple):
    """What a model makes of a block."""

    logits: Logits
    hidden: tuple[States, ...]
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
    """The checkpoint's folder, and then its adapter's if it has one."""
    norm_fingerprint: str | None = field(default=None, compare=False)
    """A digest of the final norm, by which a head knows its target. Neither a precision nor a LoRA
    changes it. It is None until the weights are on disk."""
    tokenizer_stops: tuple[int, ...] = field(default=(), compare=False)
    """Those of the stop tokens that only the tokenizer names."""
    naming: Naming | None = field(default=None, compare=False, repr=False)
    """How its files name their tensors. It is None until the weights are on disk."""

    @property
    def configured_stops(self) -> tuple[int, ...]:
        """The stop tokens that fingerprints cover. The tokenizer's digest covers the others."""
        return tuple(token for token in self.stop_tokens if token not in self.tokenizer_stops)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def is_head(self) -> bool:
        return isinstance(self.config, HeadConfig)

    @property
    def why_no_trees(self) -> str | None:
        if not self.config.recurrent:
            return None
        return "its recurrent layers would need a state for each branch"

    def require_model(self) -> None:
        """Refuses a head where a whole model is needed."""
        if isinstance(self.config, HeadConfig):
            raise ModelError(
                f"{self.name} is {self.config.title}: it can be a draft, but no target."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Loaded:
    """What models and heads share: their weights, and how and where those are held."""

    weights: dict[str, PyTree]
    description: Description = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})
    quantize: str | None = field(default=None, metadata={"static": True})
    placement: Placement = field(default_factory=Placement.on, metadata={"static": True})
    attention: str | None = field(default=None, metadata={"static": True})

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

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """Makes an empty cache.

        Args:
            batch: The number of rows.
            capacity: The number of tokens that each row has room for.

        Returns:
            A pytree with an entry for each layer, whose format suits the back end.
        """
        return self._empty_cache(batch, capacity, rings=False)

    def _empty_cache(self, batch: int, capacity: int, rings: bool) -> Cache:
        kernel, config = self.attention or self.backend, self.description.config
        kernel = "cudnn" if kernel == "hopper" and self.mesh else kernel  # a draft copied to a mesh
        return empty_cache(config, batch, capacity, self.dtype, rings, kernel, self.placement)


class Shortlist(NamedTuple):
    """The only tokens that a model proposes when it drafts, and their rows of its head."""

    tokens: Int[Array, " kept"]
    head: ops.Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pretrained(Loaded):
    """A loaded checkpoint: a `Model` whose leaves are its weights, with its tokenizer.

    It is a pytree, so it can be passed to `jax.jit` and moved with `jax.device_put`. Its Flax
    module is split once, when it is loaded, so that a call walks no object graph.

    Attributes:
        weights: A nested dict of the module's parameters.
        description: The checkpoint's name, config, tokenizer and stop tokens.
        backend: "jax", or the instruction set of the CPU kernels.
        dtype: The precision of the cache, and of the matrices unless they are quantised.
        quantize: The format that the matrices were rounded to, if any.
        placement: The platform and the mesh that it runs on.
        attention: "hopper", "cudnn" or "pallas" for a fused kernel, and otherwise None.
        graph: The structure of the Flax module.
        shortlist: The only tokens that it proposes as a draft, if its vocabulary was trimmed.

    Examples:
        >>> import jax.numpy as jnp, specjax
        >>> model = specjax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokens, positions = jnp.array([[5, 6, 7]]), jnp.array([[0, 1, 2]])
        >>> logits, cache = model(tokens, positions, model.init_cache(1, 16))
        >>> logits.shape == (1, 3, model.vocab_size)
        True
    """

    graph: nnx.GraphDef = field(metadata={"static": True})
    shortlist: Shortlist | None = None

    rewinds = True
    """The cache can go back to an earlier length, as far as `ops.earliest` says."""

    @classmethod
    def build(
        cls,
        description: Description,
        weights: Weights,
        backend: str,
        dtype: str,
        quantize: str | None = None,
    ) -> "Pretrained":
        """Makes a model from weights under the decoder's own names, as `tensors` gives them."""
        graph, state = nnx.split(Decoder(description.config, weights))
        return cls(nnx.to_pure_dict(state), description, backend, dtype, quantize, graph=graph)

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

    @property
    def why_no_trees(self) -> str | None:
        """Why it cannot read a tree of drafts, if it cannot."""
        if self.attention == "pallas":
            return 'the TPU\'s kernel takes no mask. Load it with attention="xla"'
        return self.description.why_no_trees

    def _decoding_cache(self, batch: int, capacity: int) -> Cache:
        """Decoding never goes back far, so here a sliding window's layer keeps little more."""
        return self._empty_cache(batch, capacity, rings=True)

    def unpacked(self, name: str, stride: int = 1) -> np.ndarray:
        """A vector, or every `stride`-th row of a matrix, in float32 and the checkpoint's order."""
        weight = self.tensors()[name]
        if self.layout is None or self.layout.shards == 1:
            return np.asarray(ops.unpack(weight, stride))
        places = self.layout.stored_rows(self.config, name, weight.shape[0])
        if len(weight.shape) == 1:
            return np.asarray(fetch(weight))[places]
        ids = places[::stride]
        blocks = np.split(ids, range(_GATHERED_ROWS, len(ids), _GATHERED_ROWS))
        return np.concatenate([fetch(_take_rows(weight, block)) for block in blocks])

    def tensors(self) -> dict[str, ops.Weight]:
        """The weights under the decoder's own names, as `build` takes them."""
        flat = traverse_util.flatten_dict(self.weights)
        return {".".join(map(str, path)): weight for path, weight in flat.items()}

    def named_weights(self) -> dict[str, Array]:
        """The weights as plain arrays, whatever the back end, the format and the mesh.

        Returns:
            A dict with the checkpoint's own names and shapes, and any LoRA adapter merged in. The
            matrices have the model's `dtype`, and vectors are float32. A quantised matrix gives
            the values that it was rounded to. A tied output head is not listed.
        """
        from specjax.models.swapping import named_weights  # which imports this module

        return dict(named_weights(self))

    def with_weights(
        self, weights: Mapping[str, ArrayLike], *, lora_scale: float | None = None
    ) -> "Pretrained":
        """A model with some or all of its weights replaced. This one does not change.

        The new one is held, quantised and sharded as this one is, so it runs the same compiled
        programs. On the "jax" back end, the call can be traced and differentiated.

        Args:
            weights: Arrays of floats, named as in `named_weights` or in transformers. The factors
                of a LoRA adapter may be among them, named as in PEFT. Their product is added to
                this model's matrix, so give each new adapter to the base model.
            lora_scale: The adapter's alpha over its rank. Its factors cannot be given without it.

        Returns:
            The new model. It shares the arrays that were not replaced.

        Raises:
            ModelError: If a name is unknown, or an array has the wrong shape or is not of floats.
            OptionError: If `weights` is not a dict, or `lora_scale` is missing or is no number.
        """
        from specjax.models.swapping import with_weights  # which imports this module

        return with_weights(self, weights, lora_scale)

    def save(self, folder: str | Path) -> None:
        """Writes a Hugging Face checkpoint of `named_weights`, for `load` or for transformers.

        Args:
            folder: A new or empty folder. It appears only once it is whole.

        Raises:
            StorageError: If the folder holds files already, or cannot be written.
            ModelError: If the config or the tokenizer that it was loaded from is gone.
        """
        from specjax.models.saving import save  # which imports this module

        save(self, Path(folder).expanduser())

    def module(self) -> Decoder:
        """The Flax module, over these weights."""
        return nnx.merge(self.graph, self.weights)

    def __call__(self, tokens: Tokens, positions: Positions, cache: Cache) -> tuple[Logits, Cache]:
        """Reads tokens, each of which sees the cache up to its own position.

        Args:
            tokens: The token ids.
            positions: Where each token is stored. One at `specjax.PADDING` is not stored.
            cache: From `init_cache`, or from an earlier call.

        Returns:
            The float32 logits of the token after each one, and the cache with these tokens in it.
        """
        output = self.read_block(Block(tokens, positions), cache)
        return output.logits, output.cache

    def with_hidden(
        self, tokens: Tokens, positions: Positions, cache: Cache
    ) -> tuple[Logits, list[States], Cache]:
        """The same call, which also gives each layer's input and the last layer's output."""
        output = self.read_block(Block(tokens, positions), cache, range(self.config.layers + 1))
        return output.logits, list(output.hidden), output.cache

    def read_block(
        self, block: Block, cache: Cache, layers: Sequence[int] = (), head: ops.Weight | None = None
    ) -> Output:
        """Runs one pass.

        Args:
            block: The tokens, where each is stored, and which tokens each one sees.
            cache: From `init_cache`, or from an earlier pass.
            layers: The hidden states to return: 0 is the embedding, and i the output of layer i.
            head: Some rows of the output head, to use in its place.

        Returns:
            The logits, those hidden states, and the cache with the block's tokens in it.

        Raises:
            ModelError: If a leaf is not the weight that it stands for, or if the block is no chain
                and attention runs in the TPU's kernel.
        """
        check_weights(self.name, self.config, self.weights, self.layout)
        forward = _forward if self.mesh is None else _forward_on_mesh
        output = forward(self, head, block, cache)
        return output._replace(hidden=tuple(output.hidden[layer] for layer in layers))

    def commit_block(self, cache: Cache, kept: Block) -> Cache:
        """The cache as if only the kept tokens of the last pass had been read.

        A chain's are at their positions already, and the next pass writes over the others. A
        tree's kept path moves there from its `indices`. A recurrent layer learns here which tokens
        it need not be able to undo.
        """
        if kept.indices is not None:
            move = ops.move
            if self.mesh is not None:
                specs = row_specs(self.mesh, (cache, kept.indices, kept.positions))
                move = jax.shard_map(move, mesh=self.mesh, in_specs=specs, out_specs=specs[0])
            cache = move(cache, kept.indices, kept.positions)
        return ops.commit(cache, kept.positions)

    def __repr__(self) -> str:
        sizes = self.mesh.shape.items() if self.mesh else ()
        spread = "".join(f", {axis}={size}" for axis, size in sizes)
        return f"<{self.name}: {self.quantize or self.dtype} on {self.backend}{spread}>"


_take_rows = jax.jit(ops.take_rows)


def _forward(model: Pretrained, head: PyTree, block: Block, cache: Cache) -> Output:
    """One pass, with all the hidden states."""
    decoder, (batch, width) = model.module(), block.tokens.shape
    spare = -width % (_GPU_ROWS // math.gcd(batch, _GPU_ROWS)) if batch < _GPU_ROWS else 0
    stream, cache = decoder(block, cache, spare if model.platform == "gpu" else 0)
    hidden = tuple(x[:, :width] for x in stream)
    return Output(decoder.logits(hidden[-1], block.positions < ops.PADDING, head), hidden, cache)


@jax.jit
def _forward_on_mesh(model: Pretrained, head: PyTree, block: Block, cache: Cache) -> Output:
    """Runs the decoder on each device's part of the weights, of the batch and of the cache."""
    config, layout = model.config, model.layout
    assert layout is not None
    block_specs, cache_specs = row_specs(layout.mesh, (block, cache))
    return jax.shard_map(
        lambda own, *rest: _forward(replace(model, weights=layout.parallel(config, own)), *rest),
        mesh=layout.mesh,
        in_specs=(layout.all_specs(model.weights), PartitionSpec(), block_specs, cache_specs),
        out_specs=Output(block_specs.tokens, block_specs.tokens, cache_specs),
        check_vma=False,
    )(model.weights, head, block, cache)
