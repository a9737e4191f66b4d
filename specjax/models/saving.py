"""Writes a model as a Hugging Face checkpoint."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike
from safetensors import SafetensorError
from safetensors.numpy import save_file

from specjax.errors import StorageError
from specjax.files import replacing, write_json, writing
from specjax.models.families import Family, llama, read_fields
from specjax.models.model import Description, Pretrained
from specjax.models.shortlist import write_shortlist
from specjax.models.swapping import named_weights, naming_of
from specjax.placement import fetch
from specjax.text.loading import copy_tokenizer


def save(model: Pretrained, folder: Path) -> None:
    """All hosts gather the weights, and the first writes them."""
    hosts, naming = model.placement.hosts, naming_of(model)
    hosts.first(_require_empty, folder)
    tensors = {
        naming.in_transformers(naming.family.short_name(name)): np.ascontiguousarray(fetch(array))
        for name, array in named_weights(model)
    }
    shortlist = fetch(model.shortlist.tokens) if model.shortlist else None
    hosts.first(_write, model, folder, tensors, shortlist)


def write_description(
    folder: Path,
    description: Description,
    dtype: str,
    tokenizer_folders: Sequence[Path],
    shortlist: ArrayLike | None,
) -> Family:
    """Writes all but the weights, from the config that the model was loaded with."""
    config = description.config
    original, family = read_fields(description.folders[0], description.name)
    ids = {"eos_token_id": list(description.stop_tokens) or None}
    fields = original.values | family.layer_fields(config) | {"vocab_size": config.vocab_size}
    for outdated in "torch_dtype", "quantization_config":
        fields.pop(outdated, None)
    if "layer_types" in original.values and not config.recurrent:
        fields |= llama.typed_layer_fields(config)
    fields |= {"dtype": dtype, "tie_word_embeddings": config.tied, **ids}
    if (fields.get("pad_token_id") or 0) >= config.vocab_size:
        fields["pad_token_id"] = None
    write_json(folder / "config.json", fields)
    write_json(folder / "generation_config.json", ids)
    copy_tokenizer(tokenizer_folders, folder)
    if shortlist is not None:
        write_shortlist(folder, np.asarray(shortlist))
    return family


def _require_empty(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and any(folder.iterdir()):
            raise StorageError(f"{folder} is not empty. Save to a new folder.")


def _write(
    model: Pretrained, folder: Path, tensors: dict[str, np.ndarray], shortlist: np.ndarray | None
) -> None:
    folder, description = folder.resolve(), model.description
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        beside = Path(tempfile.mkdtemp(".partial", f".{folder.name}.", folder.parent))
        try:
            (whole := beside / "model").mkdir()  # with the usual permissions, unlike its parent
            write_description(whole, description, model.dtype, description.folders, shortlist)
            with replacing(whole / "model.safetensors", SafetensorError) as path:
                save_file(tensors, path, {"format": "pt"})
            whole.rename(folder)
        finally:
            shutil.rmtree(beside, ignore_errors=True)
