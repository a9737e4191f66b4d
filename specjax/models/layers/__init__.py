"""The kinds of layer beside attention and the plain feed-forward network. Each is one file."""

from specjax.models import parts
from specjax.models.layers.delta_net import DeltaNet
from specjax.models.layers.experts import Mixture
from specjax.models.layers.layer_embeddings import LayerEmbedding, LayerInputs
from specjax.models.layers.short_convolution import ShortConvolution
from specjax.models.layers.side_experts import SideMixture

MIXERS: dict[type[parts.Recurrent], type[DeltaNet | ShortConvolution]] = {
    parts.DeltaNet: DeltaNet,
    parts.ShortConvolution: ShortConvolution,
}
"""The module for each shape of recurrent mixer."""
