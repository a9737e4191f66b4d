"""The shape of a decoder, whatever family it comes from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from specjax.models.parts import Experts, Recurrent
from specjax.ops import Activation
from specjax.ops.pointwise import GATED

TARGET_FINGERPRINT = "specjax_target"
"""The key of a head's config.json that holds its `target_fingerprint`."""


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding, optionally slowed down by `factor` for a longer context.

    With `ramp`, as in Llama 3, a frequency is slowed only as far as it turns rarely within the
    original context: fully below `low` turns, and not at all above `high`.
    """

    theta: float
    factor: float = 1.0
    ramp: tuple[int, float, float] | None = None
    """The original context, `low` and `high`. It stays a plain tuple, since its `repr` is part of
    stored fingerprints."""

    @property
    def magnitude(self) -> float:
        """What the rotated features are multiplied by."""
        return 1.0

    def frequencies(self, size: int) -> np.ndarray:
        """Radians for each position, for each pair of a head's features."""
        # Rounded to float32 where training rounded: at long positions the difference shows.
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        base = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.ramp is None:
            return base / np.float32(self.factor)
        context, low, high = self.ramp
        kept = np.clip((context * base / (2 * math.pi) - low) / (high - low), 0, 1)
        return ((1 - kept) * base / self.factor + kept * base).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class RotaryTable(Rotary):
    """Any other rotary embedding, by its frequencies. Features beyond them are not rotated."""

    table: tuple[float, ...]
    gain: float = 1.0
    context: int | None = None
    """The positions that it serves, if the scaling decides that."""

    @property
    def magnitude(self) -> float:
        return self.gain

    def frequencies(self, size: int) -> np.ndarray:
        return np.array(self.table, np.float32)


class LayerKind(NamedTuple):
    """What the layers of one decoder can differ in, beside a config's `overrides`."""

    window: int | None
    rotary: Rotary | None
    recurrent: Recurrent | None
    experts: Experts | None


@dataclass(frozen=True)
class Config:
    """Everything about a decoder but its weights."""

    vocab_size: int
    context_length: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm: Literal["rms", "layer"]
    epsilon: float
    activation: Activation
    rotary: Rotary | None
    """The rotary embedding, or None if the positions are learned."""
    tied: bool
    """Whether the embedding is also the output head."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    windows: tuple[int | None, ...] = ()
    """How many positions each layer sees, its own included. Empty if none has a window."""
    window_rotary: Rotary | None = None
    """Takes the place of `rotary` in layers that have a window."""
    qk_norm: bool = False
    """Whether each head's queries and keys are normed."""
    post_norms: bool = False
    """Whether a block's output is normed before it joins the residual stream."""
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    """By default 1 / sqrt(head_size)."""
    attention_cap: float | None = None
    logit_cap: float | None = None
    """A cap c turns x into c tanh(x / c)."""
    unrotated_layers: tuple[int, ...] = ()
    """The layers that have no position embedding."""
    pre_norms: bool = True
    """Whether a block's input is normed."""
    joint_qk_norm: bool = False
    """Whether `qk_norm` is over all the heads together."""
    attention_gate: bool = False
    """Whether each head's query is followed by a sigmoid gate for its output."""
    sinks: bool = False
    """Whether each head has a score that takes attention's weight and gives nothing."""
    residual_scale: float = 1.0
    """What a block's output is multiplied by as it joins the residual stream."""
    logit_scale: float = 1.0
    experts: Experts | None = None
    recurrent: Recurrent | None = None
    recurrent_layers: tuple[int, ...] = ()
    """The layers that have `recurrent` in place of attention."""
    value_norm: bool = False
    """Whether each head's values are normed, with no weight."""
    layer_scalars: bool = False
    """Whether each layer's output is multiplied by a number of its own."""
    layer_embedding: int = 0
    """The width of the embedding that each layer has for each token, if any."""
    projections: Literal["qkv", "qk", "q"] = "qkv"
    """With "qk", one projection gives keys and values. With "q", they are the `lender`'s."""
    lender: int | None = None
    overrides: tuple[tuple[tuple[str, Any], ...], ...] = ()
    """For each layer, the fields that it has other values of. `of_layer` applies them."""

    @property
    def essentials(self) -> dict[str, object]:
        """The fields that fingerprints cover. Defaults are left out, so a release may add one."""
        values = ((part, getattr(self, part.name)) for part in fields(self) if part.compare)
        return {part.name: value for part, value in values if value != part.default}

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def of_layer(self, layer: int) -> "Config":
        return replace(self, **dict(self.overrides[layer])) if self.overrides else self

    @property
    def layers_with_keys(self) -> list[int]:
        """Those that have attention, and do not borrow another's keys."""
        attending = (i for i in range(self.layers) if i not in self.recurrent_layers)
        return [i for i in attending if self.of_layer(i).projections != "q"]

    def of_tensor(self, name: str) -> "Config":
        """The config whose `weight_shape` holds for one of the decoder's tensors."""
        return self.of_layer(int(name.split(".")[1])) if name.startswith("layers.") else self

    def kind(self, layer: int) -> LayerKind:
        rotary = self.window_rotary if self.window(layer) and self.window_rotary else self.rotary
        return LayerKind(
            self.window(layer),
            None if layer in self.unrotated_layers else rotary,
            self.recurrent if layer in self.recurrent_layers else None,
            self.experts if self.experts and layer not in self.experts.dense_layers else None,
        )

    def with_layers(self, kept: Sequence[int]) -> "Config":
        def among(layers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new for new, old in enumerate(kept) if old in layers)

        windows, experts = tuple(map(self.window, kept)), self.experts
        return replace(
            self,
            layers=len(kept),
            windows=windows if any(windows) else (),
            unrotated_layers=among(self.unrotated_layers),
            recurrent_layers=among(self.recurrent_layers),
            experts=experts and replace(experts, dense_layers=among(experts.dense_layers)),
        )

    def weight_shape(self, module: str) -> tuple[int, ...]:
        """The shape of the weight of a module of the decoder, such as "qkv" or a norm."""
        width, queries = self.width, self.heads * self.head_size
        keys, parts = self.kv_heads * self.head_size, filter(None, (self.experts, self.recurrent))
        return {
            **{name: shape for part in parts for name, shape in part.shapes(width).items()},
            "embedding": (self.vocab_size, width),
            "head": (self.vocab_size, width),
            "positions": (self.context_length, width),
            "qkv": (
                (1 + self.attention_gate) * queries + (len(self.projections) - 1) * keys,
                width,
            ),
            "q_norm": (queries if self.joint_qk_norm else self.head_size,),
            "k_norm": (keys if self.joint_qk_norm else self.head_size,),
            "scalar": (1,),
            "layer_embedding": (self.vocab_size, self.layers * self.layer_embedding),
            "layer_projection": (self.layers * self.layer_embedding, width),
            "layer_norm": (self.layer_embedding,),
            "embedding_gate": (self.layer_embedding, width),
            "embedding_out": (width, self.layer_embedding),
            "sinks": (self.heads,),
            "output": (width, queries),
            "up": (self.mlp_width * (2 if self.activation in GATED else 1), width),
            "down": (width, self.mlp_width),
        }.get(module, (width,))

    @property
    def head_name(self) -> str:
        """The tensor that makes the logits."""
        return "embedding.weight" if self.tied else "head.weight"


@dataclass(frozen=True, kw_only=True)
class HeadConfig(Config):
    """What every kind of head says of itself. The base fields are those of its own layers.

    Each kind has a subclass, whose type chooses its drafter and its training. The names and order
    of the fields are part of stored runs' fingerprints.
    """

    title: ClassVar[str]
    """The kind in messages, such as "an EAGLE-3 head"."""

    draft_vocab: int
    target_width: int
    features: tuple[int, ...] | None
    """The target's hidden states that it reads: 0 is the embedding, i the output of layer i."""
    made_for: str | None = field(default=None, compare=False)
    """The name of the target that it was trained for."""
    target_fingerprint: str | None = field(default=None, compare=False)
    """That target's `norm_fingerprint`."""

    @property
    def method(self) -> str:
        """Its name as `--head-type` has it, if a new one can be made."""
        return self.title

    @property
    def drafts(self) -> int:
        """How many tokens one pass of it drafts."""
        return 1

    @property
    def borrows_embedding(self) -> bool:
        """Whether it embeds tokens with the target's matrix."""
        return True

    def network(self, weights: Mapping[str, Any]) -> Any:
        """Its one definition over these weights, for decoding and for training."""
        raise NotImplementedError

    def features_in(self, target: Config) -> tuple[int, ...]:
        """The hidden states that it reads of this target. A kind may have a default."""
        return self.features or ()
