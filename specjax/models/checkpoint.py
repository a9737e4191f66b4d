"""A checkpoint that has been found and checked, but whose weights are not yet in memory."""

import contextlib
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

import jax.numpy as jnp
import numpy as np

from specjax.errors import ModelError, SpecjaxError
from specjax.machine import allocating
from specjax.models import lora
from specjax.models.config import Config
from specjax.models.families import Family, Source, read_fields
from specjax.models.hub import Location, locate
from specjax.models.model import Description
from specjax.models.naming import HEAD, Naming
from specjax.models.quantized import CodedTensor, Scheme, gather, read_scheme
from specjax.models.stops import read_stops
from specjax.models.tensors import DTYPES, Stored, Tensor, list_tensors, main_dtype, weight_files
from specjax.ops.formats.coded import BITS
from specjax.text.loading import read_tokenizer
from specjax.text.tokenizer import Tokenizer

_SCALE_BITS = 0.5
"""A float32 scale and zero point for 128 weights. Smaller groups take more."""

_tokenizers: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()
"""Equal tokenizers are shared. JAX's caches outlive a model and refer to its tokenizer, so they
would otherwise keep one for each time that it was loaded."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's files. Opening one is quick, so that a request can be refused early."""

    location: Location
    family: Family
    description: Description
    dtype: str
    """The dtype that the weights are stored in or, until they are downloaded, the config's."""
    adapter: lora.Adapter | None = None
    tensors: dict[str, Tensor] | None = None
    """The tensors by the names that `sources` uses. None until they are downloaded."""
    scheme: Scheme | None = None
    """How it was quantised, if it was published so."""
    coded: dict[str, CodedTensor] = field(default_factory=dict)
    """The quantised matrices, which are not among `tensors`."""

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None) -> "Checkpoint":
        """Reads the config and the tokenizer, and checks the weights if they are on disk."""
        with allocating(f"opening {name!s:.80}", "Raise the process's limits."):
            location, adapter = _locate(name, revision)
            return location.mending(lambda: cls._read(str(name), location, adapter))

    @classmethod
    def _read(cls, name: str, location: Location, adapter: lora.Adapter | None) -> "Checkpoint":
        folder = location.folder
        folders = (folder, adapter.location.folder) if adapter else (folder,)
        with _errors_name_the_adapter(adapter):
            fields, family = read_fields(folder, location.name if adapter else name)
            config, scheme = family.config(fields), read_scheme(fields)
            if scheme and adapter:
                fields.refuse("quantization_config", "an adapter needs the unquantised weights")
        if adapter:
            config = replace(config, vocab_size=_adapted_vocab_size(adapter, family, config))
        if tokenizer := read_tokenizer(*folders):
            tokenizer = _tokenizers.setdefault(tokenizer.digest, tokenizer)
        stops, added = read_stops(folders, fields, tokenizer, config.vocab_size)
        description = Description(name, config, tokenizer, stops + added, folders, None, added)
        dtype = fields.get("dtype", fields.get("torch_dtype"))
        dtype = dtype if dtype in DTYPES.values() else "float32"
        checkpoint = cls(location, family, description, dtype, adapter, scheme=scheme)
        on_disk = all((folder / file).exists() for file in weight_files(folder))
        return checkpoint.fetched() if on_disk or not location.repository else checkpoint

    @property
    def sources(self) -> dict[str, Source]:
        """Where each of the decoder's tensors comes from."""
        return self.family.all_sources(self.description.config)

    @property
    def parameters(self) -> int:
        shapes = (shape for source in self.sources.values() for shape in source.parts.values())
        return sum(map(math.prod, shapes))

    @property
    def stored(self) -> list[Stored]:
        """Every tensor in its files, used or not."""
        folder = self.location.folder
        return [tensor for file in weight_files(folder) for tensor in list_tensors(folder / file)]

    def fetched(self) -> "Checkpoint":
        """This checkpoint with its weights on disk, and checked against its config."""
        if self.tensors is not None:
            return self
        self.location.fetch(weight_files(self.location.folder))
        tensors: dict[str, Tensor] = {
            self.family.short_name(tensor.name): tensor
            for tensor in self.stored
            if not re.fullmatch(self.family.unused, tensor.name)
        }
        config = self.description.config
        for name in self.family.surplus(config):
            tensors.pop(name, None)
        if config.tied and HEAD in tensors:
            tensors.setdefault(_embedding_name(self.family, config), tensors[HEAD])
        if self.adapter:
            self._merge_adapter(self.adapter, tensors)
        config = self.family.from_tensors(config, tensors)
        if config.tied:
            config = _resolve_tie(config, tensors, _embedding_name(self.family, config))
        checkpoint = replace(self, description=replace(self.description, config=config))
        if self.scheme:
            coded = gather(self.scheme, tensors, checkpoint.sources, self.description.name)
            checkpoint = replace(checkpoint, coded=coded)
        checkpoint._check(tensors)
        (norm,) = checkpoint.sources["norm.weight"].parts
        fingerprint = hashlib.sha256(tensors[norm].read().astype(jnp.bfloat16).tobytes())
        description = replace(checkpoint.description, norm_fingerprint=fingerprint.hexdigest()[:16])
        names = {self.family.short_name(tensor.name): tensor.name for tensor in self.stored}
        description = replace(description, naming=Naming(self.family, names))
        dtype = main_dtype(tensors.values())
        return replace(checkpoint, description=description, dtype=dtype, tensors=tensors)

    def fingerprint(self) -> str:
        """Tells checkpoints apart wherever they are, by their settings and part of each tensor."""
        description, tensors = self.description, self.stored
        digest = hashlib.sha256(description.tokenizer.digest if description.tokenizer else b"")
        digest.update(f"{description.config.essentials}{description.configured_stops}".encode())
        if self.adapter:
            digest.update(repr(self.adapter.scales).encode())
            tensors += [t for parts in self.adapter.modules.values() for t in parts.values()]
        for tensor in sorted(tensors, key=lambda tensor: tensor.name):
            digest.update(tensor.sample() if tensor.dtype in DTYPES else b"")
        return digest.hexdigest()[:16]

    def coded_parts(self, source: Source) -> list[CodedTensor]:
        """The parts of one of the decoder's matrices if it was published quantised, or none."""
        return [self.coded[name] for name in source.parts if name in self.coded]

    def coded_bits(self, name: str, source: Source) -> float | None:
        """About the size of such a weight, with its share of a scale. Until fetched, a guess."""
        if self.tensors is not None:
            parts = self.coded_parts(source)
            return BITS[parts[0].code] + _SCALE_BITS if parts else None
        return (
            self.scheme.bits + _SCALE_BITS if self.scheme and name.startswith("layers.") else None
        )

    def blocks(self, source: Source) -> list[np.ndarray]:
        """One of the decoder's tensors as blocks of rows, which may be views of the files."""
        assert self.tensors is not None
        parts = [source.as_rows(self.tensors[name].read()) for name in source.parts]
        return [x.astype(np.float32) + source.offset for x in parts] if source.offset else parts

    def _merge_adapter(self, adapter: lora.Adapter, tensors: dict[str, Tensor]) -> None:
        """A tied head and embedding are adapted each on its own, as they were in training."""
        embedding = _embedding_name(self.family, self.description.config)
        if self.description.config.tied and embedding in tensors:
            adapted = {self.family.short_name(f"{module}.weight") for module in adapter.modules}
            if adapted & {embedding, HEAD}:
                adapter.fields.choice("ensure_weight_tying", False)
            tensors.setdefault(HEAD, tensors[embedding])
        flipped = {embedding, *self.sources.get("positions.weight", Source({})).parts}
        flipped |= {name for s in self.sources.values() if s.transposed for name in s.parts}
        for module, kind in itertools.product(adapter.modules, ("weight", "bias")):
            name = self.family.short_name(full := f"{module}.{kind}")
            if re.fullmatch(self.family.unused, full):
                continue
            if merged := adapter.merge(module, kind, tensors.get(name), name in flipped):
                tensors[name] = merged

    def _check(self, tensors: dict[str, Tensor]) -> None:
        sources = self.sources.values()
        expected = {n: s for source in sources for n, s in source.parts.items()}
        ids = {name for source in sources if source.ids for name in source.parts}
        mismatch = f"The weights of {self.description.name} do not match its config.json"
        for source in sources:
            if len({getattr(self.coded.get(name), "code", None) for name in source.parts}) > 1:
                first, *_, last = source.parts
                raise ModelError(
                    f"{self.description.name} quantises the matrices from {first} to {last} in "
                    "different ways, and specjax multiplies by them as one."
                )
        for name, shape in expected.items():
            if name in self.coded:
                continue
            if name not in tensors:
                raise ModelError(f"{mismatch}: the tensor {name} is missing.")
            if tensors[name].shape != shape:
                raise ModelError(f"{mismatch}: {name} is {tensors[name].shape}, not {shape}.")
            if tensors[name].dtype not in (("I32", "I64") if name in ids else DTYPES):
                raise ModelError(
                    f"{self.description.name} stores {name} as {tensors[name].dtype}. "
                    "Use a checkpoint in float32, bfloat16 or float16."
                )
        if unknown := sorted(tensors.keys() - expected.keys()):
            raise ModelError(f"{mismatch}: it has no place for the tensor {unknown[0]}.")


def _embedding_name(family: Family, config: Config) -> str:
    return next(iter(family.sources(config)["embedding.weight"].parts))


def _adapted_vocab_size(adapter: lora.Adapter, family: Family, config: Config) -> int:
    """An adapter that was trained with new tokens holds the whole of the longer embedding."""
    for module, parts in adapter.modules.items():
        named = family.short_name(f"{module}.weight") == _embedding_name(family, config)
        if named and "weight" in parts and parts["weight"].shape:
            return parts["weight"].shape[0]
    return config.vocab_size


def _resolve_tie(config: Config, tensors: dict[str, Tensor], embedding_name: str) -> Config:
    """A tied head may be stored too. A copy is dropped, but one that differs was trained alone."""
    head, embedding = tensors.get(HEAD), tensors.get(embedding_name)
    if head and embedding and head.dtype in DTYPES:
        if head is not embedding and not np.array_equal(embedding.read(), head.read()):
            return replace(config, tied=False)
        del tensors[HEAD]
    return config


def _locate(name: str | Path, revision: str | None) -> tuple[Location, lora.Adapter | None]:
    """Where the model's own weights are, and the adapter to merge into them."""
    location, adapter = locate(name, revision), None
    if (location.folder / lora.CONFIG).exists():
        adapter = location.mending(functools.partial(lora.Adapter.open, location, str(name)))
        # As in transformers. Weights beside an adapter on the hub tend to be the merged ones.
        if location.repository or not any(location.folder.glob("model.safetensors*")):
            with _errors_name_the_adapter(adapter):
                location = locate(*adapter.base)
            name = f"{adapter.base[0]}, the base of {name},"
    if not (location.folder / "config.json").exists():
        raise ModelError(f"{name} has no config.json, so it is not a Hugging Face checkpoint.")
    return location, adapter


@contextlib.contextmanager
def _errors_name_the_adapter(adapter: lora.Adapter | None) -> Iterator[None]:
    try:
        yield
    except SpecjaxError as error:
        if adapter is None:
            raise
        raise ModelError(
            f"{adapter.fields.origin} is an adapter, and its base cannot be opened: {error} To use "
            f"another, change base_model_name_or_path in a copy of {adapter.location.folder}."
        ) from error
