"""From the several tensors that each tool stores for one matrix, to its codes and scales."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from specjax.errors import ModelError
from specjax.models.families.family import Source
from specjax.models.quantized.schemes import Scheme
from specjax.models.tensors import Stored, Tensor
from specjax.ops.formats.coded import BITS, Code, Coded

_NOT_APPLIED = re.compile(
    r".*[._](weight_shape|(input|output|activation|[qkv]|kv)(_global)?_(scale|zero_point))"
)
"""What rounds activations or caches, and a shape that the config gives too."""
_FLOATS = "F32", "BF16", "F16", "F8_E4M3", "F8_E8M0"
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of eight outputs lies in its word."""
_WORD = 32
_EXPONENT_BIAS = 127


class CodedTensor(NamedTuple):
    """A quantised matrix under the name that it had before. Its values are read when asked for."""

    shape: tuple[int, ...]
    code: Code
    read: Callable[[], tuple[Coded, np.ndarray | None]]
    """Gives its rows, and the order of their inputs if that is not the usual one."""


def gather(
    scheme: Scheme, tensors: dict[str, Tensor], sources: Mapping[str, Source], model: str
) -> dict[str, CodedTensor]:
    """Takes the quantised matrices' tensors out of `tensors`, and checks their shapes."""
    found = {}
    for source in sources.values():
        for name, shape in source.parts.items():
            size = source.as_rows(np.broadcast_to(0, shape)).shape
            pieces = _Pieces(scheme, tensors, name, shape[:-2], size, model)
            if len(size) == 2 and (coded := pieces.recognise()):
                found[name] = CodedTensor(shape, *coded)
    for name in list(filter(_NOT_APPLIED.fullmatch, tensors)):
        del tensors[name]
    expected = {name for source in sources.values() for name in source.parts}
    biases = {name.removesuffix("weight") + "bias" for name in found}
    for name in biases & tensors.keys() - expected:  # older AutoGPTQ gives every matrix zeros
        if tensors[name].dtype in _FLOATS and not tensors[name].read().any():
            del tensors[name]
    return found


Reader = tuple[Code, Callable[[], tuple[Coded, np.ndarray | None]]]


@dataclass(frozen=True)
class _Pieces:
    """The tensors of one matrix, or of a `stack` of experts, of `size` rows and inputs in all."""

    scheme: Scheme
    tensors: dict[str, Tensor]
    name: str
    stack: tuple[int, ...]
    size: tuple[int, ...]
    model: str

    @property
    def module(self) -> str:
        return self.name.removesuffix("weight")

    def recognise(self) -> Reader | None:
        method, own = self.scheme.method, self.tensors.get(self.name)
        if f"{self.module}qweight" in self.tensors and method in ("awq", "gptq"):
            return self._awq() if method == "awq" else self._gptq()
        if f"{self.name}_blocks" in self.tensors:
            return self._mxfp4()
        if packed := self.tensors.get(f"{self.name}_packed"):
            return self._packed_floats() if packed.dtype == "U8" else self._packed_integers()
        return self._bytes() if own and own.dtype in ("F8_E4M3", "I8") else None

    def _bytes(self) -> Reader:
        """FP8, and compressed-tensors' unpacked formats."""
        rows, inputs = self.size
        matrix = *self.stack, rows // math.prod(self.stack), inputs
        weight = self._take(self.name, ("F8_E4M3", "I8"), matrix)
        is_inverse = f"{self.name}_scale_inv" in self.tensors  # which also multiplies the codes
        scales = self._take(self.name + ("_scale_inv" if is_inverse else "_scale"), _FLOATS)
        zeros = self._optional(f"{self.name}_zero_point", ("I8",), scales.shape)
        spread = self._spreader(scales)
        if weight.dtype == "F8_E4M3":
            return self._reader("e4m3", weight.read, lambda: spread(scales.read()))

        def unsigned(signed: np.ndarray) -> np.ndarray:
            return signed.view(np.uint8) ^ np.uint8(128)

        return self._reader(
            "uint8",
            lambda: unsigned(weight.read()),
            lambda: spread(scales.read()),
            lambda: spread(unsigned(zeros.read() if zeros else np.zeros(scales.shape, np.int8))),
        )

    def _packed_integers(self) -> Reader:
        """compressed-tensors packs each row's codes, and each column's zero points."""
        (rows, inputs), name = self.size, f"{self.name}_packed"
        bits = 4 if self.tensors[name].shape == (rows, inputs * 4 // _WORD) else 8
        weight = self._take(name, ("I32",), (rows, inputs * bits // _WORD))
        scales = self._take(f"{self.name}_scale", _FLOATS)
        shape = math.ceil(rows * bits / _WORD), *scales.shape[-1:]
        zeros = self._optional(f"{self.name}_zero_point", ("I32",), shape)
        groups = self._optional(f"{self.name}_g_idx", ("I32",), (inputs,))
        spread = self._spreader(scales)

        def read_zeros() -> np.ndarray:
            middle = np.full(scales.shape, 1 << (bits - 1), np.uint8)
            return spread(_fields(zeros.read().T, bits).T[:rows] if zeros else middle)

        code = _integers(bits)
        return self._reader(code, weight.read, lambda: spread(scales.read()), read_zeros, groups)

    def _packed_floats(self) -> Reader:
        """NVFP4 divides each group's scale by the matrix's. MXFP4's scales are exponents."""
        rows, inputs = self.size
        weight = self._take(f"{self.name}_packed", ("U8",), (rows, inputs // 2))
        scales = self._take(f"{self.name}_scale", (*_FLOATS, "U8"))
        whole = self._optional(f"{self.name}_global_scale", _FLOATS, (1,))
        spread = self._spreader(scales)

        def read_scales() -> np.ndarray:
            own = _powers(scales) if scales.dtype == "U8" else scales.read().astype(np.float32)
            return spread(own / whole.read().astype(np.float32) if whole else own)

        return self._reader("e2m1", weight.read, read_scales)

    def _mxfp4(self) -> Reader:
        (rows, inputs), (size,) = self.size, self.scheme.columns[:1] or (1,)
        groups = *self.stack, rows // math.prod(self.stack), inputs // size
        weight = self._take(f"{self.name}_blocks", ("U8",), (*groups, size // 2))
        scales = self._take(f"{self.name}_scales", ("U8",), groups)
        return self._reader("e2m1", weight.read, lambda: _powers(scales).reshape(rows, -1))

    def _awq(self) -> Reader:
        """Everything is transposed, and a word has eight outputs."""
        rows, inputs = self.size
        weight = self._take(f"{self.module}qweight", ("I32",), (inputs, rows // 8))
        scales, zeros, spread = self._scales_and_zeros(4)

        def by_output(tensor: Stored) -> np.ndarray:
            codes = _fields(tensor.read(), 4).reshape(tensor.shape[0], -1, 8)[..., _AWQ_ORDER]
            return codes.reshape(tensor.shape[0], -1).T

        return self._reader(
            "uint4",
            lambda: _in_bytes(by_output(weight), 4),
            lambda: spread(scales.read().T),
            lambda: spread(by_output(zeros)),
        )

    def _gptq(self) -> Reader:
        """Everything is transposed, and a word has consecutive inputs."""
        (rows, inputs), name = self.size, f"{self.module}qweight"
        bits = 4 if self.tensors[name].shape == (inputs * 4 // _WORD, rows) else 8
        weight = self._take(name, ("I32",), (inputs * bits // _WORD, rows))
        scales, zeros, spread = self._scales_and_zeros(bits)
        offset, mask = np.uint8(self.scheme.zero_offset), np.uint8((1 << bits) - 1)
        return self._reader(
            _integers(bits),
            lambda: weight.read().T,
            lambda: spread(scales.read().T),
            lambda: spread((_fields(zeros.read(), bits).T + offset) & mask),
            self._optional(f"{self.module}g_idx", ("I32", "I64"), self.size[1:]),
        )

    def _scales_and_zeros(self, bits: int) -> tuple[Stored, Stored, Callable]:
        rows, scales = self.size[0], self._take(f"{self.module}scales", _FLOATS)
        if scales.shape[1:] != (rows,) or rows * bits % _WORD:
            self._refuse(f"{scales.name} is {scales.shape}, for {rows} outputs")
        zeros = self._take(
            f"{self.module}qzeros", ("I32",), (scales.shape[0], rows * bits // _WORD)
        )
        return scales, zeros, self._spreader(scales._replace(shape=scales.shape[::-1]))

    def _spreader(self, scales: Stored) -> Callable[[np.ndarray], np.ndarray]:
        """From a table like the scales', to one with a row for each output and equal groups."""
        (rows, inputs), count = self.size, math.prod(self.stack)
        high, wide = (1, 1, *scales.shape)[-2:] if math.prod(scales.shape) > count else (1, 1)
        if count * high * wide != math.prod(scales.shape):
            self._refuse(f"{scales.name} is {scales.shape}")
        height = self._side(scales, rows // count, high, (*self.scheme.rows, 1))
        width = self._side(scales, inputs, wide, self.scheme.columns)
        if (step := math.gcd(width, inputs)) % 8:
            self._refuse(f"{scales.name} has groups of {step} inputs, which 8 does not divide")
        down, across = np.arange(rows // count) // height, np.arange(0, inputs, step) // width
        return lambda x: x.reshape(count, high, wide)[:, down][..., across].reshape(rows, -1)

    def _side(self, scales: Stored, size: int, groups: int, stated: tuple[int, ...]) -> int:
        """A group's size, which the shapes alone do not give if the last group is cut short."""
        for side in size, *stated:
            if math.ceil(size / side) == groups:
                return side
        self._refuse(f"{scales.name} has {groups} groups of {size}, and no stated size gives that")

    def _reader(
        self,
        code: Code,
        codes: Callable[[], np.ndarray],
        scales: Callable[[], np.ndarray],
        zeros: Callable[[], np.ndarray] | None = None,
        groups: Stored | None = None,
    ) -> Reader:
        """`groups` has the group of each input, if they need not be consecutive."""
        rows, inputs = self.size

        def read() -> tuple[Coded, np.ndarray | None]:
            own = np.ascontiguousarray(codes()).view(np.uint8).reshape(rows, -1)
            factors, order = scales().astype(np.float32), None
            if groups and (np.diff(indices := groups.read()) < 0).any():
                order = np.argsort(indices, kind="stable").astype(np.int32)
                own = _in_bytes(_fields(own, BITS[code])[:, order], BITS[code])
            if groups and not self._are_even(groups.read()):
                self._refuse(f"the groups of {groups.name} are not of the stated size")
            return Coded(own, factors, zeros() if zeros else None, code), order

        if inputs % 8:
            self._refuse(f"it has {inputs} inputs, which 8 does not divide")
        return code, read

    def _are_even(self, groups: np.ndarray) -> bool:
        index, sizes = np.arange(len(groups)), (len(groups), *self.scheme.columns)
        return any(np.array_equal(np.sort(groups), index // size) for size in sizes)

    def _take(self, name: str, dtypes: tuple[str, ...], shape: tuple | None = None) -> Stored:
        if not isinstance(tensor := self.tensors.pop(name, None), Stored):
            self._refuse(f"the tensor {name} is missing")
        if tensor.dtype not in dtypes or shape not in (None, tensor.shape):
            wanted = f"{' or '.join(dtypes)} {shape or ''}".strip()
            self._refuse(f"{name} is {tensor.dtype} {tensor.shape}, not {wanted}")
        return tensor

    def _optional(self, name: str, dtypes: tuple[str, ...], shape: tuple) -> Stored | None:
        return self._take(name, dtypes, shape) if name in self.tensors else None

    def _refuse(self, reason: str) -> NoReturn:
        raise ModelError(
            f"{self.model} does not store {self.name} as {self.scheme.method}: {reason}."
        )


def _integers(bits: int) -> Code:
    return "uint4" if bits == 4 else "uint8"


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """The numbers that are packed along the last axis, lowest bits first."""
    own = np.ascontiguousarray(words).view(np.uint8)
    return own if bits == 8 else np.stack([own & 15, own >> 4], -1).reshape(len(own), -1)


def _in_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    return np.ascontiguousarray(codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4)


def _powers(exponents: Stored) -> np.ndarray:
    return np.ldexp(np.float32(1), exponents.read().astype(np.int32) - _EXPONENT_BIAS)
