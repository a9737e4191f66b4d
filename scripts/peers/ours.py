"""specjax's entries, and the figures that only it has."""

import functools
import hashlib
import math
import sys
from collections.abc import Mapping, Sequence

import jax
import numpy as np

import specjax
from peers.race import Decode, Prompt, Timing

TITLE = "specjax"
WIDE = "bfloat16"
FORMATS = WIDE, "int8", "int4"


def plain_name(weights: str) -> str:
    return f"{TITLE}, {weights} (plain)"


def speculative_name(weights: str) -> str:
    return f"{TITLE}, {weights} (draft, lookup)"


def load(target: str) -> dict[str, specjax.Model]:
    """The target in each format."""
    narrow = {name: specjax.load(target, quantize=name) for name in FORMATS if name != WIDE}
    return {WIDE: specjax.load(target, dtype=WIDE)} | narrow


def load_drafts(draft: str) -> dict[str, specjax.Model]:
    """The draft for each format of the target. Beside int4's short passes, a cheaper step pays."""
    eight, four = (specjax.load(draft, quantize=name) for name in ("int8", "int4"))
    return {WIDE: eight, "int8": eight, "int4": four}


def entries(
    targets: Mapping[str, specjax.Model], drafts: Mapping[str, specjax.Model]
) -> dict[str, Decode]:
    """Plain and speculative decoding in each format."""
    return {
        name(weights): functools.partial(_decode, target, drafter)
        for weights, target in targets.items()
        for name, drafter in ((plain_name, None), (speculative_name, [drafts[weights], "lookup"]))
    }


def _decode(target: specjax.Model, draft: object, prompt: Prompt, budget: int) -> Timing:
    out = specjax.generate(target, prompt.ids, draft=draft, max_new_tokens=budget)
    stats, digest = out.stats, hashlib.sha256(str(out.tokens).encode()).hexdigest()
    return Timing(stats.prompt_seconds, 0, stats.decode_seconds, stats.new_tokens, digest)


def prompt_rate(model: specjax.Model, size: int) -> float:
    """Tokens a second, up to the first new token."""
    ids = np.random.default_rng(0).integers(model.vocab_size, size=size)
    return size / specjax.generate(model, ids, max_new_tokens=1).stats.time_to_first_token


def step_rate(model: specjax.Model, size: int) -> float:
    """Tokens a second of plain decoding from an empty context, as llama-bench times it."""
    out = specjax.generate(model, [1], max_new_tokens=size, stop_tokens=[])
    return out.stats.tokens_per_second


def weight_bytes(model: specjax.Model) -> int:
    """What one token's pass reads: its own experts, and no embedding that is not also the head."""
    config, total = model.config, 0
    for name, weight in model.tensors().items():
        size = sum(x.nbytes for x in jax.tree.leaves(weight))
        if ".experts_" in name:
            size = size * config.experts.chosen // config.experts.count
        total += size * (config.tied or name != "embedding.weight")
    return total


def perplexity(model: specjax.Model, prompts: Sequence[Prompt]) -> float:
    """Of the prompts' own tokens."""
    losses = []
    for prompt in prompts:
        ids = np.array([prompt.ids])
        positions = np.arange(ids.size, dtype=np.int32)[None]
        losses.extend(_losses(model, ids, positions).tolist())
    return math.exp(np.mean(losses))


@jax.jit
def _losses(model: specjax.Model, ids: jax.Array, positions: jax.Array) -> jax.Array:
    logits, _ = model(ids, positions, model.init_cache(*ids.shape))
    return -jax.nn.log_softmax(logits[0])[positions[0, :-1], ids[0, 1:]]


def first_token(target: str, prompt: str, *flags: str) -> list[str]:
    """A command that ends after one token."""
    command = "-m", "specjax", "generate", "--target", target, "--max-new-tokens", "1"
    return [sys.executable, *command, *flags, prompt]
