"""The draft in training: float32 weights, made from a loaded model and made back into one."""

import hashlib
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax import ops
from specjax.models.model import Description, Pretrained, Shortlist
from specjax.placement import fetch


class Student(NamedTuple):
    weights: dict[str, Array]
    shortlist: Int[Array, " kept"] | None
    """The ids of a trimmed vocabulary, in order."""
    frozen: dict[str, Array] | None = None
    """A head's embedding, and the output rows of a new one."""


def describe(draft: Description, target: Description) -> Description:
    """The trained draft has its own shape but the target's tokens."""
    config = replace(draft.config, vocab_size=target.vocab_size)
    return replace(draft, config=config, tokenizer=target.tokenizer, stop_tokens=target.stop_tokens)


def master_weights(draft: Pretrained, vocab_size: int) -> dict[str, Array]:
    """A float32 copy, with a row for each of the target's tokens. New ones start at the mean."""
    weights = {name: ops.unpack(weight) for name, weight in draft.tensors().items()}
    for name in {"embedding.weight", draft.config.head_name}:
        rows = weights[name][:vocab_size]
        added = jnp.tile(rows.mean(0), (vocab_size - len(rows), 1))
        weights[name] = jnp.concatenate([rows, added])
    return weights


def held(weight: Any, backend: str, dtype: str) -> ops.Weight:
    """A master weight as the decoder would load it."""
    narrow = weight.astype(jnp.dtype(dtype))
    if weight.ndim == 1:
        return jnp.array(narrow, jnp.float32)
    return ops.prepare(np.array(narrow), backend)


def to_model(student: Student, description: Description, backend: str, dtype: str) -> Pretrained:
    """The student as the decoder would load it."""
    weights = {name: held(weight, backend, dtype) for name, weight in student.weights.items()}
    model = Pretrained.build(description, weights, backend, dtype)
    if (kept := student.shortlist) is None:
        return model
    head = held(student.weights[description.config.head_name][kept], backend, dtype)
    return replace(model, shortlist=Shortlist(kept.copy(), head))


def beside(
    target: Pretrained, student: Student, description: Description, dtype: str
) -> Pretrained:
    """The student as a model that runs where the target does."""
    if target.mesh is None:
        return to_model(student, description, target.backend, dtype)
    model = target.placement.put(to_model(fetch(student), description, target.backend, dtype))
    return replace(model, placement=target.placement.replicated())


def off_mesh(model: Pretrained) -> Pretrained:
    if model.mesh is None:
        return model
    weights: Any = {name: model.unpacked(name) for name in model.tensors()}
    student = Student(weights, fetch(model.shortlist.tokens) if model.shortlist else None)
    return to_model(student, model.description, model.backend, model.dtype)


def fingerprint(model: Pretrained) -> str:
    """Tells models apart wherever they are stored, by the config, the whole embedding, which is
    all that new tokens change, and a sample of the rows of each other matrix."""
    assert model.tokenizer is not None
    config = model.config.essentials
    digest = hashlib.sha256(f"{config}{model.stop_tokens}{model.dtype}{model.quantize}".encode())
    digest.update(model.tokenizer.digest)
    for name in sorted(model.tensors()):
        digest.update(model.unpacked(name, 61 if name.startswith("layers.") else 1).data)
    return digest.hexdigest()[:16]
