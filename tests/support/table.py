import jax.numpy as jnp
import numpy as np

from specjax.testing.table import Table


def counter(vocab=32, stride=1, **options):
    """Greedily, it adds `stride` to the last token."""
    logits = 5 * np.roll(np.eye(vocab, dtype=np.float32), stride, axis=1)
    return Table(jnp.broadcast_to(logits, (vocab,) * 3), **options)
