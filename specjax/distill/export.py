"""The draft as an ordinary Hugging Face folder, or a head as the `speculators` package has it."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from specjax.distill.student import Student
from specjax.errors import StorageError
from specjax.files import check_version, read_json, replacing, write_json
from specjax.models.checkpoint import HEAD
from specjax.models.config import Config
from specjax.models.families import Family, eagle, read_fields
from specjax.models.families.llama import typed_layer_fields
from specjax.models.heads.eagle import EagleConfig
from specjax.models.model import Description
from specjax.models.shortlist import write_shortlist
from specjax.text.loading import copy_tokenizer

FORMAT_VERSION = 1

_WEIGHTS = "model.safetensors"


class Best(NamedTuple):
    step: int
    alpha: float


def export(
    folder: Path,
    student: Student,
    draft: Description,
    target: Description,
    dtype: str,
    slots: int,
    best: Best,
) -> None:
    """Only the weights differ between two exports of a run, and they are written last."""
    if isinstance(draft.config, EagleConfig):
        tensors = _head(folder, student, draft.config, target, dtype, slots)
    else:
        tensors = _model(folder, student, draft, target, dtype)
    metadata = {"format": "pt", "specjax_version": FORMAT_VERSION, **best._asdict()}
    with replacing(folder / _WEIGHTS, SafetensorError) as temporary:
        save_file(tensors, temporary, {key: str(value) for key, value in metadata.items()})
        shutil.copymode(folder / "config.json", temporary)


def _head(
    folder: Path, student: Student, config: EagleConfig, target: Description, dtype: str, slots: int
) -> dict[str, np.ndarray]:
    """Writes the config, and returns the tensors. A head with every token has no lists."""
    architectures = read_json(target.folders[0] / "config.json").get("architectures") or []
    fields = eagle.speculators_fields(config, architectures, slots)
    write_json(folder / "config.json", fields | {"dtype": dtype})
    weights: Any = student.weights | (student.frozen or {})
    # `speculators` 0.9.0 does not fetch absent embeddings from the target: it leaves them unset.
    tensors = _stored(eagle.SPECULATORS, replace(config, own_embedding=True), weights, dtype)
    tokens = np.array(student.shortlist)
    if len(tokens) < config.vocab_size:
        tensors["d2t"] = tokens.astype(np.int64) - np.arange(len(tokens))
        tensors["t2d"] = np.isin(np.arange(config.vocab_size), tokens)
    return tensors


def _model(
    folder: Path, student: Student, draft: Description, target: Description, dtype: str
) -> dict[str, np.ndarray]:
    """Writes the small files, and returns the tensors."""
    fields, family = read_fields(draft.folders[0], draft.name)
    config = dict(fields.values)
    ids = {"eos_token_id": list(target.stop_tokens) or None}
    config.pop("torch_dtype", None)
    config |= family.layer_fields(draft.config) | {"vocab_size": draft.vocab_size}
    if "layer_types" in fields.values:
        config |= typed_layer_fields(draft.config)
    config |= {"dtype": dtype, "tie_word_embeddings": draft.config.tied, **ids}
    if (config.get("pad_token_id") or 0) >= draft.vocab_size:
        config["pad_token_id"] = None
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", ids)
    copy_tokenizer(target.folders, folder)
    if student.shortlist is not None:
        write_shortlist(folder, np.asarray(student.shortlist))
    tensors = _stored(family, draft.config, student.weights, dtype)
    if not draft.config.tied:
        tensors[HEAD] = np.asarray(student.weights["head.weight"]).astype(jnp.dtype(dtype))
    return tensors


def _stored(
    family: Family, config: Config, weights: Mapping[str, Any], dtype: str
) -> dict[str, np.ndarray]:
    """Under the family's own names."""
    tensors = {}
    for name, (parts, transposed, offset) in family.sources(config).items():
        whole = (np.asarray(weights[name]) - offset).astype(jnp.dtype(dtype))
        sizes = [shape[-1 if transposed else 0] for shape in parts.values()]
        for part, piece in zip(parts, np.split(whole, np.cumsum(sizes)[:-1]), strict=True):
            tensors[family.body + part] = np.ascontiguousarray(piece.T if transposed else piece)
    return tensors


def exported(folder: Path) -> Best | None:
    """The weights themselves say how good they are, so that no kill can part the two."""
    if not (path := folder / _WEIGHTS).exists():
        return None
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
        check_version(path, metadata.get("specjax_version"), FORMAT_VERSION)
        return Best(int(metadata["step"]), float(metadata["alpha"]))
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({error}). Delete it and run again.") from error
