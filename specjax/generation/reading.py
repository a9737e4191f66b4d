"""Teacher-forced passes over many texts, in one shape, with each device taking rows of its own."""

import functools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from specjax.decode.prefill import CHUNK
from specjax.generation.capacity import bucket
from specjax.models import Target
from specjax.ops import PADDING, Block
from specjax.placement import fetch

Read = Callable[[Any, Block, PyTree, PyTree], tuple[PyTree, PyTree]]
"""Given a model, a chunk, the cache and the chunk's labels: what it finds, and the new cache."""


def read_texts(
    model: Target,
    read: Read,
    texts: Sequence[np.ndarray],
    labels: Sequence[PyTree],
    batch_size: int,
    capacity: int | None = None,
) -> Iterator[PyTree]:
    """Yields what `read` finds in each text. That and a text's labels have an entry per token.

    Without a `capacity`, each batch's cache is as large as its longest text needs.
    """
    placement = model.placement
    rows = batch_size + -batch_size % placement.ways("batch")
    for first in range(0, len(texts), rows):
        group = texts[first : first + rows]
        width = -(-max(map(len, group)) // CHUNK) * CHUNK
        table = functools.partial(_padded, rows, width)
        positions = table(*(np.arange(len(text), dtype=np.int32) for text in group), fill=PADDING)
        tables = table(*group), positions, jax.tree.map(table, *labels[first : first + rows])
        cache, parts = model.init_cache(rows, capacity or bucket(width, model)), []
        for start in range(0, width, CHUNK):
            chunk = jax.tree.map(itemgetter(np.s_[:, start : start + CHUNK]), tables)
            tokens, at, own = placement.put(chunk, placement.row_specs(chunk))
            part, cache = read(model, Block(tokens, at), cache, own)
            parts.append(part)
        found = jax.tree.map(lambda *x: np.concatenate(x, 1), *fetch(parts))
        for row, text in enumerate(group):
            yield jax.tree.map(itemgetter(np.s_[row, : len(text)]), found)


def _padded(rows: int, width: int, *arrays: np.ndarray, fill: int = 0) -> np.ndarray:
    whole = np.full((rows, width, *arrays[0].shape[1:]), fill, arrays[0].dtype)
    for row, entries in enumerate(arrays):
        whole[row, : len(entries)] = entries
    return whole
