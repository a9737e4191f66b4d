"""One decoder, the families of checkpoints that run on it, heads, and loading."""

from specjax.models.heads import Head
from specjax.models.loading import load
from specjax.models.model import Pretrained
from specjax.models.protocol import Model, Target, as_target
