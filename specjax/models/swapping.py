"""A model's weights, out and in, as plain arrays under its checkpoint's names."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import NamedSharding
from jaxtyping import Array, PyTree

from specjax import ops
from specjax.errors import ModelError, OptionError
from specjax.machine import allocating
from specjax.mesh import spec
from specjax.models.families import Source
from specjax.models.loading import Storage
from specjax.models.model import Pretrained, Shortlist
from specjax.models.naming import HEAD, Naming
from specjax.ops.leaves import array_type, holds_floats
from specjax.ops.linear import dtype_in_memory
from specjax.ops.packed import Arena
from specjax.ops.reordered import Reordered
from specjax.ops.weights import round_to

Arrays = dict[str, Array | np.ndarray]

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?(?:\.weight)?")
"""A LoRA factor, as PEFT names it in a file or in a live model."""
_REMEDY = "Replace fewer weights at a time, or drop a model that is no longer needed."


def naming_of(model: Pretrained) -> Naming:
    if model.description.naming is None:
        raise ModelError(f"{model.name} was not read from a checkpoint, so it has no names.")
    return model.description.naming


def named_weights(model: Pretrained) -> Iterator[tuple[str, Array]]:
    """One tensor at a time, so that whoever saves them need not hold all on the device."""
    naming = naming_of(model)
    for name, source in naming.family.all_sources(model.config).items():
        for part, array in _parts(model, name, source).items():
            yield naming.in_files(part), array


def with_weights(model: Pretrained, weights: object, lora_scale: Any) -> Pretrained:
    sources = naming_of(model).family.all_sources(model.config)
    given, factors = _checked(model, sources, weights)
    if factors and not (isinstance(lora_scale, Real) and math.isfinite(lora_scale)):
        raise OptionError(f"LoRA factors need lora_scale, their alpha / r, not {lora_scale!r}.")
    storage = Storage(model.dtype, model.quantize, model.backend, model.placement)
    tensors, shortlist = model.tensors(), model.shortlist
    changed = {n: s for n, s in sources.items() if s.parts.keys() & {*given, *factors}}
    if name := next((name for name in changed if _is_coded(tensors[name])), None):
        raise ModelError(
            f"{model.name} was published quantised, and specjax cannot round "
            f"{next(iter(changed[name].parts))} in that way again. Load the unquantised checkpoint."
        )
    arena = Arena(sum(x.nbytes for name in changed for x in jax.tree.leaves(tensors[name])))
    with allocating(f"new weights for {model.name}", _REMEDY):
        for name, source in changed.items():
            kept = {} if source.parts.keys() <= given.keys() else _parts(model, name, source)
            blocks = []
            for part in source.parts:
                block = _in_memory(model, given[part] if part in given else kept[part])
                block = source.as_rows(block)
                if part in factors:
                    a, b = (_in_memory(model, x).astype(np.float32) for x in factors[part])
                    block = block.astype(np.float32) + lora_scale * (b @ a)
                blocks.append(block.astype(np.float32) + source.offset if source.offset else block)
            tensors[name] = _held(model, storage, arena, name, blocks, tensors[name])
            if shortlist and name == model.config.head_name:
                rows = [blocks[0][np.asarray(shortlist.tokens)]]
                head = _held(model, storage, arena, "shortlist.weight", rows, shortlist.head)
                shortlist = Shortlist(shortlist.tokens, head)
    paths = traverse_util.flatten_dict(model.weights)
    new = {path: tensors[".".join(map(str, path))] for path in paths}
    return replace(model, weights=traverse_util.unflatten_dict(new), shortlist=shortlist)


def _is_coded(weight: ops.Weight) -> bool:
    return isinstance(weight, Reordered) or getattr(weight, "code", None) is not None


def _parts(model: Pretrained, name: str, source: Source) -> dict[str, Array]:
    """The checkpoint's tensors that were stacked into one of the decoder's, as new arrays."""
    weight, layout = model.tensors()[name], model.layout
    rows = np.arange(weight.shape[0])
    rows = layout.stored_rows(model.config, name, len(rows)) if layout else rows
    parts = {}
    for part, ids in source.split(rows).items():
        array = _rows(weight, ids, model.dtype, source.offset)
        parts[part] = source.as_stored(part, _sharded(model, name, array))
    return parts


@jax.jit(static_argnames=("dtype", "offset"))
def _rows(weight: ops.Weight, ids: Array, dtype: str, offset: float) -> Array:
    if isinstance(weight, jax.Array) and weight.ndim == 1:
        return weight[ids] - offset
    return ops.take_rows(weight, ids).astype(dtype)


def _sharded(model: Pretrained, name: str, array: Array) -> Array:
    if (layout := model.layout) is None:
        return array
    parts = spec(layout.mesh, layout.axes(name), array.shape)
    return jax.device_put(array, NamedSharding(layout.mesh, parts))


def _in_memory(model: Pretrained, array: Array | np.ndarray) -> Array | np.ndarray:
    """An array on a CPU is read in place as NumPy's, which compiles nothing."""
    if isinstance(array, jax.core.Tracer):
        if model.backend != "jax":
            raise ModelError("The CPU kernels cannot take traced weights. Load with backend='jax'.")
        return array
    stays = model.platform != "cpu" or not getattr(array, "is_fully_addressable", True)
    return array if stays else np.asarray(array)


def _held(
    model: Pretrained, storage: Storage, arena: Arena, name: str, blocks: list, old: ops.Weight
) -> ops.Weight:
    """A new weight in the format and on the devices of the old one."""
    if all(isinstance(block, np.ndarray) for block in blocks):
        new = storage.convert(model.config, model.dtype, arena, name, *blocks)
    else:
        new = _convert_on_device(model, storage, name, blocks)

    def placed(new: Array, old: Array) -> Array:
        if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
            return new
        return jax.device_put(new, old.sharding) if new.committed or old.committed else new

    return jax.tree.map(placed, new, old)


def _convert_on_device(model: Pretrained, storage: Storage, name: str, blocks: list) -> ops.Weight:
    """`Storage.convert`, for arrays that are traced or that should not pass through the host."""
    vector, layout = blocks[0].ndim == 1, model.layout
    dtype = "float32" if vector else model.dtype
    # A copy, since the caller's optimiser may donate the arrays that it gave.
    whole = jnp.array(jnp.concatenate([block.astype(dtype) for block in blocks]), copy=True)
    if layout:
        whole = _sharded(model, name, whole[layout.order(model.config, name, len(whole))])
    if not vector and (kind := storage.format_of(name)):
        return layout.quantize(name, whole, kind) if layout else round_to(kind, whole)
    return whole.astype(dtype_in_memory(dtype, "jax", model.platform))


def _checked(
    model: Pretrained, sources: Mapping[str, Source], weights: object
) -> tuple[Arrays, dict[str, tuple[PyTree, PyTree]]]:
    """The arrays by their names in `sources`, and each adapted matrix's factors A and B."""
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise OptionError(f"weights must be a dict from names to arrays, not {weights!r:.80}.")
    naming, given, halves = naming_of(model), Arrays(), dict[str, Arrays]()
    shapes = {part: shape for source in sources.values() for part, shape in source.parts.items()}
    (embedding,) = sources["embedding.weight"].parts
    shapes.setdefault(HEAD, shapes[embedding])
    for name, array in weights.items():
        if not isinstance(array, jax.Array | np.ndarray) or not holds_floats(array):
            raise ModelError(
                f"{name} must be a JAX or NumPy array of floats, not {array_type(array)}."
            )
        factor = _FACTOR.fullmatch(name)
        part = naming.family.short_name(f"{factor[1]}.weight" if factor else name)
        if part not in shapes:
            close = difflib.get_close_matches(name, map(naming.in_files, shapes), 1)
            hint = f"Did you mean {close[0]}?" if close else "named_weights() lists them."
            raise ModelError(f"{model.name} has no weight {name!r:.200}. {hint}")
        own, key = (halves.setdefault(part, {}), factor[2]) if factor else (given, part)
        if key in own:
            raise ModelError(f"{name} is given twice, under two spellings.")
        if not factor and array.shape != shapes[part]:
            raise ModelError(f"{name} must have the shape {shapes[part]}, not {array.shape}.")
        own[key] = array
    if model.config.tied:
        _fold_tied_head(model, embedding, given, halves)
    flipped = {part for source in sources.values() if source.transposed for part in source.parts}
    return given, {
        part: _factors(naming.in_files(part), own, shapes[part][:: -1 if part in flipped else 1])
        for part, own in halves.items()
    }


def _fold_tied_head(
    model: Pretrained, embedding: str, given: Arrays, halves: Mapping[str, Arrays]
) -> None:
    """A state dict of transformers lists a tied matrix under both of its names."""
    if halves.keys() & {HEAD, embedding}:
        raise ModelError(f"{model.name} ties its head to its embedding, so neither takes a LoRA.")
    if (head := given.pop(HEAD, None)) is not None:
        table = given.setdefault(embedding, head)
        if table is not head and not (_in_memory(model, table) == _in_memory(model, head)).all():
            raise ModelError(f"{model.name} ties {HEAD} to its embedding, but the two differ.")


def _factors(name: str, given: Arrays, shape: tuple[int, ...]) -> tuple[PyTree, PyTree]:
    if len(given) < 2:
        raise ModelError(f"The LoRA of {name} needs both lora_A and lora_B.")
    a, b = given["A"], given["B"]
    if len(shape) != 2 or a.ndim != 2 or (b.shape, a.shape[1]) != ((shape[0], len(a)), shape[1]):
        raise ModelError(
            f"The LoRA of {name} has A of {a.shape} and B of {b.shape}, but B @ A must be {shape}."
        )
    return a, b
