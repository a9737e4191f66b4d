"""The scalings of the rotary embedding that are held as a table of frequencies."""

import math

import numpy as np

from specjax.models.config import Rotary, RotaryTable
from specjax.models.families.family import MOST_POSITIONS, Fields


def table(plain: Rotary, frequencies: np.ndarray, gain: float = 1, context: int = 0) -> RotaryTable:
    rounded = tuple(frequencies.astype(np.float32).tolist())
    return RotaryTable(plain.theta, table=rounded, gain=gain, context=context or None)


def original_context(rope: Fields) -> int:
    return rope.positions("original_max_position_embeddings", rope.get("max_position_embeddings"))


def yarn(rope: Fields, plain: Rotary, size: int) -> RotaryTable:
    """YaRN (Peng et al., arXiv 2309.00071) slows only the frequencies that turn rarely."""
    original, stated = original_context(rope), rope.positions("max_position_embeddings", 1)
    factor = rope.number("factor", stated / original)
    if plain.theta <= 1:
        rope.refuse("rope_theta", "YaRN needs it above 1")

    def pair_that_turns(name: str, default: int) -> float:
        turns = rope.number(name) if rope.get(name) else default
        return size / 2 * math.log(original / (2 * math.pi * turns), plain.theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)
    usual = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    frequencies = plain.frequencies(size) * (slowed / factor + 1 - slowed)
    context = min(max(stated, int(original * factor)), MOST_POSITIONS)
    return table(plain, frequencies, rope.number("attention_factor", usual), context)


def longrope(rope: Fields, plain: Rotary, size: int) -> RotaryTable:
    """LongRoPE (Ding et al., arXiv 2402.13753) has a factor for each frequency.

    Past the original context it changes all of them, and so every key that was already read. The
    context therefore ends there, unless the two sets of factors are equal.
    """
    original = original_context(rope)
    factor = rope.number("factor", rope.positions("max_position_embeddings", 1) / original)
    if not isinstance(short := rope.get("short_factor"), list) or len(short) != size // 2:
        rope.refuse("short_factor", f"it must list {size // 2} numbers")
    factors = [Fields({"short_factor": x}, rope.origin).number("short_factor") for x in short]
    usual = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    context = 0 if rope.get("long_factor") == short else original
    gain = rope.number("attention_factor", usual)
    return table(plain, plain.frequencies(size) / np.array(factors, np.float32), gain, context)


def proportional(rope: Fields, plain: Rotary, size: int) -> RotaryTable:
    """Gemma 4's keeps a share of a whole head's frequencies, the fastest, and stops the others."""
    turning = np.arange(size // 2) < rope.number("partial_rotary_factor", 1) * size // 2
    return table(plain, turning * plain.frequencies(size) / rope.number("factor", 1))
