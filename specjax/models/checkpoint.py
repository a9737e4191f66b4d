"""A checkpoint that has been found and checked, but whose weights are not yet in memory."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from specjax.errors import ModelError
from specjax.files import read_json
from specjax.models.config import Config
from specjax.models.families import FAMILIES, Family, Fields, Source
from specjax.models.hub import Location, locate
from specjax.models.model import Description
from specjax.models.tensors import DTYPES, Stored, list_tensors, main_dtype, weight_files
from specjax.text.tokenizer import read_tokenizer

HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Opening one is quick, so that a request can be refused before any long download."""

    location: Location
    family: Family
    description: Description
    dtype: str
    """As the weights are stored or, until they are downloaded, as the config says."""
    tensors: dict[str, Stored] | None = None
    """By the names that `sources` uses. None until they are downloaded."""

    @classmethod
    def open(cls, name: str | Path, revision: str | None = None) -> "Checkpoint":
        """Reads the config and the tokenizer, and checks the weights if they are on disk."""
        location = locate(name, revision)
        folder = location.folder
        if not (folder / "config.json").exists():
            raise ModelError(f"{name} has no config.json, so it is not a Hugging Face checkpoint.")
        fields = Fields(read_json(folder / "config.json"), str(name))
        family = _family(fields)
        config = family.config(fields)
        description = Description(
            str(name), config, read_tokenizer(folder), _stop_tokens(folder, fields, config), folder
        )
        dtype = fields.get("dtype", fields.get("torch_dtype"))
        dtype = dtype if dtype in DTYPES.values() else "float32"
        checkpoint = cls(location, family, description, dtype)
        on_disk = all((folder / file).exists() for file in weight_files(folder))
        return checkpoint.fetched() if on_disk or not location.repository else checkpoint

    @property
    def sources(self) -> dict[str, Source]:
        """Where each of the decoder's tensors comes from."""
        config = self.description.config
        head = {"head.weight": Source({HEAD: (config.vocab_size, config.width)})}
        return self.family.sources(config) | ({} if config.tied else head)

    @property
    def parameters(self) -> int:
        shapes = (shape for source in self.sources.values() for shape in source.parts.values())
        return sum(map(math.prod, shapes))

    def fetched(self) -> "Checkpoint":
        """This checkpoint with its weights on disk, and checked against its config."""
        if self.tensors is not None:
            return self
        files = weight_files(self.location.folder)
        self.location.fetch(files)
        tensors = {
            tensor.name.removeprefix(self.family.prefix): tensor
            for tensor in list_tensors([self.location.folder / file for file in files])
            if not tensor.name.endswith(self.family.buffers)
        }
        checkpoint = self._settle_head(tensors)
        checkpoint._check(tensors)
        dtype = main_dtype(list(tensors.values()))
        return dataclasses.replace(checkpoint, tensors=tensors, dtype=dtype)

    def read(self, source: Source) -> np.ndarray:
        """One of the decoder's tensors, in its stored dtype."""
        assert self.tensors is not None
        parts = [self.tensors[name].read() for name in source.parts]
        parts = [part.T for part in parts] if source.transposed else parts
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _settle_head(self, tensors: dict[str, Stored]) -> "Checkpoint":
        """A tied head may be stored too, or instead. If it differs, it was trained on its own."""
        config = self.description.config
        if not config.tied or HEAD not in tensors or tensors[HEAD].dtype not in DTYPES:
            return self
        (name,) = self.sources["embedding.weight"].parts
        if np.array_equal(tensors.setdefault(name, tensors[HEAD]).read(), tensors[HEAD].read()):
            del tensors[HEAD]
            return self
        untied = dataclasses.replace(
            self.description, config=dataclasses.replace(config, tied=False)
        )
        return dataclasses.replace(self, description=untied)

    def _check(self, tensors: dict[str, Stored]) -> None:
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


def _family(fields: Fields) -> Family:
    if not isinstance(kind := fields.get("model_type"), str) or kind not in FAMILIES:
        fields.refuse("model_type", f"specjax supports the architectures {', '.join(FAMILIES)}")
    if fields.get("quantization_config"):
        fields.refuse("quantization_config", "specjax needs the unquantised checkpoint")
    return FAMILIES[kind]


def _stop_tokens(folder: Path, fields: Fields, config: Config) -> tuple[int, ...]:
    generation = Fields(read_json(folder / "generation_config.json", optional=True), fields.origin)
    source = fields if generation.get("eos_token_id") is None else generation
    value: Any = source.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        source.refuse("eos_token_id", "it must be a token id or a list of them")
    return tuple(token for token in tokens if 0 <= token < config.vocab_size)
