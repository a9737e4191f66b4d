import numpy as np

from specjax.policies.costs import Costs


def costs(step, extra, k=7):
    """In plain passes: `step` for the drafter, and `extra` for each draft that is checked."""
    verify = np.tile(1 + np.cumsum([0, *np.broadcast_to(extra, k)])[:, None], 2)
    return Costs(*map(np.float32, ([64, 500], [step, step], verify)))


def tree_costs(passes, shapes):
    """A whole round with each shape, in plain passes."""
    return np.ones((len(shapes), 2), np.float32) * np.float32(passes).reshape(-1, 1)
