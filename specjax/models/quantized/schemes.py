"""What a config's `quantization_config` says, and which of its options are refused.

Only weights are held quantised. Activations and caches keep the model's precision, so settings that
would round those are accepted and not applied.
"""

from collections.abc import Callable
from typing import NamedTuple

from specjax.models.families.family import Fields, whole


class Scheme(NamedTuple):
    method: str
    bits: int
    """The fewest that any matrix has. Each one's own follows from its tensors."""
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    """The sizes of the groups that share a scale, beside a whole row or matrix."""
    zero_offset: int = 0
    """What was taken from each zero point before it was stored."""


def read_scheme(fields: Fields) -> Scheme | None:
    if not any((own := fields.inner("quantization_config")).values.values()):
        return None
    method = own.get("quant_method")
    if not isinstance(method, str) or method not in _READERS:
        fields.refuse("quantization_config", f"its quant_method must be {', '.join(_READERS)}")
    return _READERS[method](own)


def _group(fields: Fields, default: int) -> tuple[int, ...]:
    """A group of -1 is the whole row."""
    return () if fields.get("group_size") == -1 else (fields.count("group_size", default),)


def _block(fields: Fields, name: str) -> list[tuple[int, ...]]:
    if (sides := fields.get(name)) is None:
        return [(), ()]
    if not isinstance(sides, list) or len(sides) != 2 or any((whole(x) or 0) < 1 for x in sides):
        fields.refuse(name, "it must be two sizes")
    return [(int(side),) for side in sides]


def _fp8(fields: Fields) -> Scheme:
    fields.choice("fmt", "e4m3")
    fields.choice("expert_dtype", "fp8")
    rows, columns = _block(
        fields.with_defaults({"weight_block_size": [128, 128]}), "weight_block_size"
    )
    return Scheme("fp8", 8, rows, columns)


def _awq(fields: Fields) -> Scheme:
    for name in "version", "format", "checkpoint_format":
        fields.choice(name, "gemm", "GEMM")
    fields.choice("zero_point", True)
    return Scheme("awq", int(fields.choice("bits", 4)), (), _group(fields, 128))


def _gptq(fields: Fields) -> Scheme:
    formats = [fields.choice(name, "gptq", "gptq_v2") for name in ("format", "checkpoint_format")]
    fields.choice("is_marlin_format", False)
    for name in "rotation", "adapter":
        fields.choice(name, None)
    bits, offset = int(fields.choice("bits", 4, 8)), int("gptq_v2" not in formats)
    return Scheme("gptq", bits, (), _group(fields, 128), offset)


def _compressed_tensors(fields: Fields) -> Scheme:
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    formats += "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"
    fields.choice("format", *formats)
    fields.choice("quantization_status", "compressed", "frozen")
    fields.choice("transform_config", {})
    fields.inner("sparsity_config").choice("format", "dense")
    groups, bits = fields.inner("config_groups"), [8]
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    for group in map(groups.inner, groups.values):
        group.choice("format", *formats)
        weights = group.inner("weights")
        weights.choice("type", "int", "float")
        bits.append(int(weights.choice("num_bits", 8, 4)))
        high, wide = _block(weights, "block_structure")
        rows, columns = rows + high, columns + wide + _group(weights, 1)
    return Scheme("compressed-tensors", min(bits), rows, columns)


_READERS: dict[str, Callable[[Fields], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": lambda _: Scheme("mxfp4", 4, (), (32,)),
}
