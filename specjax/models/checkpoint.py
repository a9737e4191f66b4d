"""A checkpoint that has been found and checked, but whose weights are not yet in memory."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax.errors import ModelError, SpecjaxError
from specjax.files import read_json
from specjax.models import lora
from specjax.models.families import Family, Fields, Source, read_fields
from specjax.models.hub import Location, locate
from specjax.models.model import Description
from specjax.models.tensors import (
    DTYPES,
    Stored,
    Tensor,
    has_weights,
    list_tensors,
    main_dtype,
    weight_files,
)
from specjax.text.loading import read_tokenizer

HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Opening one is quick, so that a request can be refused before any long download."""

    location: Location
    family: Family
    description: Description
    dtype: str
    """As the weights are stored or, until they are downloaded, as the config says."""
    adapter: lora.Adapter | None = None
    tensors: dict[str, Tensor] | None = None
    """By the names that `sources` uses. None until they are downloaded."""

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None) -> "Checkpoint":
        """Reads the config and the tokenizer, and checks the weights if they are on disk."""
        location, adapter = _locate(name, revision)
        folder = location.folder
        folders = (folder, adapter.location.folder) if adapter else (folder,)
        with _blaming_the_base(adapter):
            fields, family = read_fields(folder, location.name if adapter else str(name))
            config = family.config(fields)
        tokenizer, stops = read_tokenizer(*folders), _stop_tokens(folders, fields)
        if adapter and tokenizer:  # PEFT saves no config, so a new end token is named only there
            stops = tuple(dict.fromkeys(stops + tokenizer.end_tokens))
        description = Description(str(name), config, tokenizer, stops, folders)
        dtype = fields.get("dtype", fields.get("torch_dtype"))
        dtype = dtype if dtype in DTYPES.values() else "float32"
        checkpoint = cls(location, family, description, dtype, adapter)._settle_vocabulary()
        on_disk = all((folder / file).exists() for file in weight_files(folder))
        return checkpoint.fetched() if on_disk or not location.repository else checkpoint

    @property
    def sources(self) -> dict[str, Source]:
        """Where each of the decoder's tensors comes from."""
        config = self.description.config
        head = {"head.weight": Source({HEAD: (config.vocab_size, config.width)})}
        table = self.family.sources(config)
        return table if config.head_name in table else table | head

    @property
    def parameters(self) -> int:
        shapes = (shape for source in self.sources.values() for shape in source.parts.values())
        return sum(map(math.prod, shapes))

    @property
    def stored(self) -> list[Stored]:
        """Every tensor in its files, used or not."""
        folder = self.location.folder
        return list_tensors([folder / file for file in weight_files(folder)])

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
        if self.description.config.tied and (head := tensors.get(HEAD)):
            tensors.setdefault(self._embedding, head)
        if self.adapter:
            self._adapt(self.adapter, tensors)
        checkpoint = self._with(**vars(self.family.settle(self.description.config, tensors)))
        checkpoint = checkpoint._settle_head(tensors)
        checkpoint._check(tensors)
        dtype = main_dtype(list(tensors.values()))
        return dataclasses.replace(checkpoint, tensors=tensors, dtype=dtype)._marked()

    def fingerprint(self) -> str:
        """Tells checkpoints apart wherever they are, by their settings and part of each tensor."""
        tokenizer, tensors = self.description.tokenizer, self.stored
        digest = hashlib.sha256(tokenizer.digest if tokenizer else b"")
        digest.update(
            f"{self.description.config.essentials}{self.description.stop_tokens}".encode()
        )
        if self.adapter:
            digest.update(repr(self.adapter.scales).encode())
            tensors += [t for parts in self.adapter.modules.values() for t in parts.values()]
        for tensor in sorted(tensors, key=lambda tensor: tensor.name):
            digest.update(tensor.sample() if tensor.dtype in DTYPES else b"")
        return digest.hexdigest()[:16]

    def read(self, source: Source) -> np.ndarray:
        """One of the decoder's tensors, in its stored dtype or wider."""
        return np.concatenate(self.blocks(source))

    def blocks(self, source: Source) -> list[np.ndarray]:
        """The same as blocks of rows, which may be views of the files."""
        assert self.tensors is not None
        parts = [self.tensors[name].read() for name in source.parts]
        parts = [part.T for part in parts] if source.transposed else parts
        return [x.astype(np.float32) + source.offset for x in parts] if source.offset else parts

    @property
    def _embedding(self) -> str:
        return next(iter(self.sources["embedding.weight"].parts))

    def _with(self, **changes: Any) -> "Checkpoint":
        config = dataclasses.replace(self.description.config, **changes)
        stops = tuple(t for t in self.description.stop_tokens if 0 <= t < config.vocab_size)
        description = dataclasses.replace(self.description, config=config, stop_tokens=stops)
        return dataclasses.replace(self, description=description)

    def _marked(self) -> "Checkpoint":
        scale = self.read(self.sources["norm.weight"]._replace(offset=0)).astype(jnp.bfloat16)
        mark = hashlib.sha256(scale.tobytes()).hexdigest()[:16]
        return dataclasses.replace(
            self, description=dataclasses.replace(self.description, norm_fingerprint=mark)
        )

    def _settle_vocabulary(self) -> "Checkpoint":
        """An adapter that was trained with new tokens holds the whole of the longer embedding."""
        for module, parts in self.adapter.modules.items() if self.adapter else ():
            named = self.family.short_name(f"{module}.weight") == self._embedding
            if named and "weight" in parts and parts["weight"].shape:
                return self._with(vocab_size=parts["weight"].shape[0])
        return self._with()

    def _adapt(self, adapter: lora.Adapter, tensors: dict[str, Tensor]) -> None:
        """A tied head and embedding are adapted each on its own, as they were in training."""
        if self.description.config.tied and self._embedding in tensors:
            adapter.fields.choice("ensure_weight_tying", False)
            tensors.setdefault(HEAD, tensors[self._embedding])
        flipped = {self._embedding, *self.sources.get("positions.weight", Source({})).parts}
        flipped |= {name for s in self.sources.values() if s.transposed for name in s.parts}
        for module, kind in itertools.product(adapter.modules, ("weight", "bias")):
            name = self.family.short_name(full := f"{module}.{kind}")
            if re.fullmatch(self.family.unused, full):
                continue
            if merged := adapter.merge(module, kind, tensors.get(name), name in flipped):
                tensors[name] = merged

    def _settle_head(self, tensors: dict[str, Tensor]) -> "Checkpoint":
        """A tied head may be stored too. If it differs, it was trained on its own."""
        if not self.description.config.tied:
            return self
        head, embedding = tensors.get(HEAD), tensors.get(self._embedding)
        if not (head and embedding and head.dtype in DTYPES):
            return self
        if head is embedding or np.array_equal(embedding.read(), head.read()):
            del tensors[HEAD]
            return self
        return self._with(tied=False)

    def _check(self, tensors: dict[str, Tensor]) -> None:
        expected = {n: s for source in self.sources.values() for n, s in source.parts.items()}
        mismatch = f"The weights of {self.description.name} do not match its config.json"
        for name, shape in expected.items():
            if name not in tensors:
                raise ModelError(f"{mismatch}: the tensor {name} is missing.")
            if tensors[name].shape != shape:
                raise ModelError(f"{mismatch}: {name} is {tensors[name].shape}, not {shape}.")
            if tensors[name].dtype not in DTYPES:
                raise ModelError(
                    f"{self.description.name} stores {name} as {tensors[name].dtype}. "
                    "Use a checkpoint in float32, bfloat16 or float16."
                )
        if unknown := sorted(tensors.keys() - expected.keys()):
            raise ModelError(f"{mismatch}: it has no place for the tensor {unknown[0]}.")


def _locate(name: str | Path, revision: str | None) -> tuple[Location, lora.Adapter | None]:
    """Where the model's own weights are, and the adapter to merge into them."""
    location, adapter = locate(name, revision), None
    if (location.folder / lora.CONFIG).exists():
        adapter = lora.Adapter.open(location, str(name))
        # As in transformers. Weights beside an adapter on the hub tend to be the merged ones.
        if location.repository or not has_weights(location.folder):
            with _blaming_the_base(adapter):
                location = locate(*adapter.base)
            name = f"{adapter.base[0]}, the base of {name},"
    if not (location.folder / "config.json").exists():
        raise ModelError(f"{name} has no config.json, so it is not a Hugging Face checkpoint.")
    return location, adapter


@contextlib.contextmanager
def _blaming_the_base(adapter: lora.Adapter | None) -> Iterator[None]:
    try:
        yield
    except SpecjaxError as error:
        if adapter is None:
            raise
        raise ModelError(
            f"{adapter.fields.origin} is an adapter, and its base cannot be opened: {error} To use "
            f"another, change base_model_name_or_path in a copy of {adapter.location.folder}."
        ) from error


def _stop_tokens(folders: Sequence[Path], fields: Fields) -> tuple[int, ...]:
    source = fields
    for folder in folders:
        generation = read_json(folder / "generation_config.json", optional=True)
        if generation.get("eos_token_id") is not None:
            source = Fields(generation, fields.origin)
    value: Any = source.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        source.refuse("eos_token_id", "it must be a token id or a list of them")
    return tuple(tokens)
