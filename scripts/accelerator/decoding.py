"""Whole completions, plain and at set rates of acceptance, against what the hardware allows."""

from time import perf_counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from accelerator.limits import peak_bytes
from accelerator.stages import CAPACITY, CONTEXT, time_stages
from specjax.generation.completion import total
from specjax.sampling import Purpose

RATES = 0.5, 0.7, 0.9

_BLOCK = specjax.verify.verifier("block")
_NEW = CAPACITY - CONTEXT
_LONG_CONTEXT, _ON_A_CPU = 7680, 768
"""With its new tokens, the first fits the capacity that a GPU gives a row unasked."""
_RATE = 0.7
_TREE, _TREE_TOKENS = 15, 64
"""A tree that fills a pass of 16 tokens, and enough tokens to time its round."""
_WARM = 8
"""Enough tokens that `auto` measures its costs and compiles the rounds that draft."""


class Synthetic(NamedTuple):
    """Does `block`'s work, and then keeps each draft with a set chance. The text is nonsense."""

    rate: float

    exact = False
    draw = _BLOCK.draw

    def __call__(self, keys, evidence):
        noise = jax.random.uniform(keys.key(Purpose.VERIFY, 1), evidence.draft_tokens.shape)
        kept = jnp.cumprod(noise < self.rate).sum(dtype=jnp.int32)
        return _BLOCK(keys, evidence)._replace(num_accepted=kept)


def measure(target, draft, batch: int, ks: list[int], bandwidth: float) -> dict:
    """Speeds are of one row. The synthetic runs use the middle one of `ks`."""
    drafter, k = target.placement.put(specjax.draft.drafter(draft, target)), ks[len(ks) // 2]
    stages, compiling = time_stages(target, drafter, batch, ks)
    rounds = {row["k"]: row["draft"] + row["verify"] + row["sampling"] for row in stages}
    plain = complete(target, batch)
    runs = _at_each_rate(target, drafter, batch, k)
    cost = max(0, rounds[k] / rounds[0] - 1) / k
    synthetic = [
        _figures(rate, k, run, plain) | {"predicted": specjax.theory.speedup(rate, k, cost)}
        for rate, run in zip(RATES, runs, strict=True)
    ]
    return {
        "batch": batch,
        "plain_tokens_per_second": plain.tokens_per_second,
        "share_of_roofline": plain.tokens_per_second * _traffic(target, batch) / bandwidth,
        "stage_seconds": stages,
        "peak_bytes": peak_bytes(),
        "synthetic": synthetic,
        "compile_seconds": {
            "plain": plain.compile_seconds,
            "speculative": runs[0].compile_seconds,
            "stages": compiling,
        },
    }


def with_a_block(target, head, batch: int) -> dict:
    """The same synthetic runs with a block drafter, at all of its drafts."""
    k, plain = head.config.drafts, complete(target, batch)
    runs = zip(RATES, _at_each_rate(target, head, batch, k), strict=True)
    return {"batch": batch, "synthetic": [_figures(rate, k, run, plain) for rate, run in runs]}


def with_a_tree(target, draft, batch: int, k: int) -> dict:
    """The seconds of a round with a tree, and with a chain that is as deep."""

    def round_seconds(tree: int) -> float:
        options = {"draft": draft, "num_draft": k, "tree": tree, "temperature": 1.0, "seed": 0}
        options |= {"stop_tokens": [], "batch_size": batch, "max_new_tokens": _TREE_TOKENS}
        for _ in range(2):  # the first builds the CUDA graphs
            outs = specjax.generate_batch(target, [list(range(CONTEXT))] * batch, **options)
        stats = total(out.stats for out in outs)
        return stats.decode_seconds / stats.rounds

    seconds = {"chain_seconds": round_seconds(0), "tree_seconds": round_seconds(_TREE)}
    return {"batch": batch, "k": k, "tree": _TREE} | seconds


def at_length(target, draft, batch: int, k: int, bandwidth: float) -> dict:
    """Plain decoding and one synthetic run, after a long prompt."""
    context = _ON_A_CPU if target.platform == "cpu" else _LONG_CONTEXT
    context = min(context, target.context_length - _NEW, draft.context_length - _NEW)
    plain = complete(target, batch, context)
    run = complete(target, batch, context, draft=draft, num_draft=k, verifier=Synthetic(_RATE))
    return {
        "batch": batch,
        "context": context,
        "plain_tokens_per_second": plain.tokens_per_second,
        "share_of_roofline": plain.tokens_per_second * _traffic(target, batch, context) / bandwidth,
        "synthetic": [_figures(_RATE, k, run, plain)],
    }


def streamed(target, draft, k: int) -> dict:
    """Tokens a second as the reader of a stream gets them, which is a round at a time."""

    def speed(**options) -> float:
        options |= {"temperature": 1.0, "seed": 0, "stop_tokens": [], "max_new_tokens": _NEW}
        pieces = specjax.stream(target, list(range(CONTEXT)), **options)
        times, counts = zip(*((perf_counter(), len(piece.tokens)) for piece in pieces), strict=True)
        return sum(counts[2:]) / (times[-1] - times[1])  # the first rounds build the CUDA graphs

    drafting = {"draft": draft, "num_draft": k, "verifier": Synthetic(_RATE)}
    return {"plain": speed(), "speculative": speed(**drafting), "acceptance": _RATE, "k": k}


def under_auto(target, draft, batch: int) -> dict:
    """Greedy, so that a random draft is never right and `auto` can only lose."""
    plain = complete(target, batch, temperature=0.0)
    run = complete(target, batch, temperature=0.0, draft=draft)
    speedup = run.tokens_per_second / plain.tokens_per_second
    return {"batch": batch, "speedup": speedup, "compile_seconds": run.compile_seconds}


def _at_each_rate(target, draft, batch: int, k: int) -> list[specjax.Stats]:
    return [complete(target, batch, draft=draft, num_draft=k, verifier=Synthetic(r)) for r in RATES]


def _figures(rate: float, k: int, run: specjax.Stats, plain: specjax.Stats) -> dict:
    return {
        "acceptance": rate,
        "k": k,
        "tokens_per_second": run.tokens_per_second,
        "tokens_per_round": run.tokens_per_round,
        "speedup": run.tokens_per_second / plain.tokens_per_second,
    }


def complete(target, batch: int, context: int = CONTEXT, **options) -> specjax.Stats:
    """Several completions for each slot when there are few, since each has its own luck."""
    count = max(batch, 6) if "draft" in options else batch
    prompts = np.random.default_rng(0).integers(target.vocab_size, size=(count, context))
    options = {"temperature": 1.0, "seed": 0, "stop_tokens": [], "batch_size": batch} | options
    warm = specjax.generate_batch(target, prompts[:batch], max_new_tokens=_WARM, **options)
    outs = specjax.generate_batch(target, prompts, max_new_tokens=_NEW, **options)
    stats = vars(total(out.stats for out in outs[: count - count % batch]))
    return specjax.Stats(**stats | {"compile_seconds": warm[0].stats.compile_seconds})


def _traffic(target, batch: int, context: int = CONTEXT) -> float:
    """The bytes that a device must read for one token: its weights, and the live cache."""
    looked_up = {"positions.weight", "embedding.weight"} - {target.config.head_name}
    read = [weight for name, weight in target.tensors().items() if name not in looked_up]
    weights = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(read))
    cache = jax.eval_shape(lambda: target.init_cache(batch, context + _NEW // 2))
    return weights + target.placement.bytes_per_device(cache)
