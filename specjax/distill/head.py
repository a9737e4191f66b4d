"""An EAGLE-3 head for training: a new one, and what a run needs to know of any."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax.distill import induction
from specjax.distill.settings import Settings
from specjax.distill.student import Student, held
from specjax.machine import default_device
from specjax.models.config import Rotary
from specjax.models.families.eagle import SPECULATORS
from specjax.models.heads import Head
from specjax.models.heads.eagle import EagleConfig
from specjax.models.model import Description, Pretrained
from specjax.placement import Placement, fetch

_COMMON_TOKENS = 4096  # a tokenizer numbers its commonest first


def design(target: Description, settings: Settings) -> Description:
    """A Llama layer of the target's sizes. vLLM takes three features, short of the last layer's."""
    theirs, depth = target.config, target.config.layers
    sizes = "vocab_size context_length width mlp_width heads kv_heads head_size epsilon"
    usual = 4096 if default_device().platform == "cpu" else 32000
    config = EagleConfig(
        **{name: getattr(theirs, name) for name in sizes.split()},
        layers=1,
        norm="rms",
        activation="swiglu",
        rotary=theirs.rotary or Rotary(10000.0),
        tied=False,
        draft_vocab=settings.vocab or min(usual, theirs.vocab_size),
        target_width=theirs.width,
        features=(0, depth // 2, depth - 1 if depth > 2 else depth),
        feature_norm="each",
        normed_residual=True,
        normed_output=True,
    )
    return Description("a new head", config, None, (), ())


def adopted(head: Head, target: Description) -> Head:
    """The head as this target's, whichever it was made for, and on no mesh."""
    folder = Path(target.name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else target.name
    features = head.config.features_in(target.config)
    config = replace(
        head.config, features=features, made_for=name, target_fingerprint=target.norm_fingerprint
    )
    head = replace(fetch(head), placement=Placement.on()) if head.mesh else head
    return replace(head, description=replace(head.description, config=config))


def new_head(target: Pretrained, settings: Settings) -> Head:
    """With the target's final norm and output rows. Its tokens stand in until there is data."""
    description = design(target.description, settings)
    config: Any = description.config
    random, weights = np.random.default_rng(settings.seed), {}
    for name, source in SPECULATORS.sources(config).items():
        shapes = list(source.parts.values())
        shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
        noise = random.standard_normal(shape, np.float32) / np.sqrt(np.float32(shape[-1]))
        weights[name] = noise if len(shape) == 2 else np.ones(shape, np.float32)
    embeddings = target.unpacked("embedding.weight")[:_COMMON_TOKENS]
    induction.wire(weights, config, np.asarray(embeddings, np.float32), random)
    weights["norm.weight"] = target.unpacked("norm.weight")
    weights["head.weight"] = target.unpacked(target.config.head_name)[: config.draft_vocab]
    ready = {name: held(w, target.backend, target.dtype) for name, w in weights.items()}
    tokens = jnp.arange(config.draft_vocab, dtype=jnp.int32)
    head = Head(ready, tokens, description, target.backend, target.dtype)
    return adopted(head, target.description)


def enrol(head: Head, target: Pretrained, kept: np.ndarray | None) -> Student:
    """Tokens that are `kept` take the place of the head's, with the target's rows, frozen."""
    weights = {name: ops.unpack(weight) for name, weight in head.weights.items()}
    own = weights.pop("embedding.weight", None)
    embedding = target.unpacked("embedding.weight") if own is None else own
    frozen = {"embedding.weight": jnp.asarray(embedding, head.dtype)}
    if kept is not None:
        del weights["head.weight"]
        frozen["head.weight"] = jnp.asarray(target.unpacked(target.config.head_name)[kept])
    return Student(weights, jnp.array(head.tokens if kept is None else kept), frozen)


def fingerprint(head: Head) -> str:
    """A new head's weights are left out, since their rounding depends on the machine."""
    digest = hashlib.sha256(f"{head.config.essentials}{head.dtype}".encode())
    for name in sorted(head.weights) if head.description.folders else ():
        digest.update(np.asarray(ops.unpack(head.weights[name], 61)).data)
    return digest.hexdigest()[:16]
