"""Checkpoints that were published quantised: from their config, and from their tensors."""

from specjax.models.quantized.schemes import Scheme, read_scheme
from specjax.models.quantized.tensors import CodedTensor, gather
