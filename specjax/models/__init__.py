"""One decoder, an adapter for each family of checkpoints, and loading."""

from specjax.models.loading import load
from specjax.models.model import Model, Pretrained

__all__ = ["Model", "Pretrained", "load"]
