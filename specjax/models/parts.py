"""The shapes of the parts that only some decoders have: experts and recurrent mixers."""

from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]
"""By the name of a module of the decoder, the shape of its weight."""


@dataclass(frozen=True)
class Experts:
    """A mixture of experts in place of the feed-forward network. Each token uses `chosen`."""

    count: int
    chosen: int
    width: int
    """The width of one expert's hidden layer."""
    normalized: bool = True
    """Whether the chosen experts' probabilities are scaled to sum to 1."""
    shared: bool = False
    """Whether the layer also has the usual network, as an expert that every token uses."""
    shared_gate: bool = False
    """Whether that one's output is multiplied by a sigmoid gate."""
    dense_layers: tuple[int, ...] = ()
    """The layers that have the usual network alone."""
    beside: bool = False
    """Whether they run beside the usual network with norms of their own, as in Gemma 4."""
    stacked: bool = False
    """Whether the checkpoint has one tensor for all the experts, and not one for each."""

    def shapes(self, width: int) -> Shapes:
        """All the experts' matrices are one, in which each has a run of rows."""
        return {
            "router": (self.count, width),
            "experts_up": (self.count * 2 * self.width, width),
            "experts_down": (self.count * width, self.width),
            "expert_scales": (self.count,),
            "shared_gate": (1, width),
        }


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet in place of attention. Each key head serves consecutive value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """How many tokens its convolution sees."""

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The queries, keys and values together, which pass through the convolution."""
        return 2 * self.key_heads * self.key_size + self.value_width

    def shapes(self, width: int) -> Shapes:
        return {
            "expand": (self.channels + self.value_width, width),
            "rates": (2 * self.value_heads, width),
            "convolution": (self.channels * self.taps,),
            "log_decay": (self.value_heads,),
            "step_bias": (self.value_heads,),
            "head_norm": (self.value_size,),
            "contract": (width, self.value_width),
        }


@dataclass(frozen=True)
class ShortConvolution:
    """LFM2's gated convolution in place of attention."""

    taps: int

    def shapes(self, width: int) -> Shapes:
        return {
            "expand": (3 * width, width),
            "convolution": (width * self.taps,),
            "contract": (width, width),
        }


Recurrent = DeltaNet | ShortConvolution
