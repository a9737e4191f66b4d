// Matrices that were published quantised. formats/coded.py defines them.
//
// A block of a panel is widened to floats in L1, and then multiplied as any float weights are.
#pragma once

#include "formats.h"

namespace specjax::SPECJAX_ISA {

// A small float's bits as a number. Its subnormals are multiplied out, since the processor may be
// set to read subnormal floats as zero.
template <int Exponent, int Mantissa>
SPECJAX_INLINE Floats small_float(Words code) {
  constexpr int bias = (1 << (Exponent - 1)) - 1, sign = Exponent + Mantissa;
  const Words size = code & ((1 << sign) - 1);
  const Floats normal = (Floats)((size << (23 - Mantissa)) + ((127 - bias) << 23));
  const Floats subnormal = to_floats((Ints)size) * (1.0f / (1 << (bias - 1 + Mantissa)));
  return (Floats)((Words)((Ints)size < (1 << Mantissa) ? subnormal : normal) | code >> sign << 31);
}

template <Format Code>
void widen_as(const Matrix& matrix, int64_t index, int64_t start, int64_t count, float* out) {
  constexpr bool whole = Code == Format::kUint4 || Code == Format::kUint8;
  constexpr int bits = Code == Format::kUint4 || Code == Format::kE2m1 ? 4 : 8, each = 32 / bits;
  const int64_t words = matrix.inputs / each, groups = (matrix.depth - words) / (whole ? 2 : 1);
  const int64_t shared = matrix.inputs / groups;
  const auto* panel = static_cast<const uint32_t*>(matrix.panels) + index * matrix.depth * kWidth;
  int64_t group = start / shared;
  for (int64_t k = start; k < start + count; k += each) {
    if (k == (group + 1) * shared) ++group;
    __builtin_prefetch(panel + (k + 2 * count) / each * kWidth);
    SPECJAX_UNROLL for (int lane = 0; lane < kWidth; lane += kLanes) {
      const Words codes = load<Words>(panel + k / each * kWidth + lane);
      const Floats scale = load(panel + (words + group) * kWidth + lane);
      const Floats zero = whole ? load(panel + (words + groups + group) * kWidth + lane) : Floats{};
      SPECJAX_UNROLL for (int i = 0; i < each; ++i) {
        const Words code = codes >> (i * bits) & ((1 << bits) - 1);
        const Floats number = whole       ? to_floats((Ints)code) - zero
                              : bits == 4 ? small_float<2, 1>(code)
                                          : small_float<4, 3>(code);
        store(out + (k - start + i) * kWidth + lane, number * scale);
      }
    }
  }
}

// Writes `count` inputs of a panel, from `start`, as a panel of Float32.
inline void widen(const Matrix& matrix, int64_t index, int64_t start, int64_t count, float* out) {
  const auto run = matrix.format == Format::kUint4   ? widen_as<Format::kUint4>
                   : matrix.format == Format::kUint8 ? widen_as<Format::kUint8>
                   : matrix.format == Format::kE2m1  ? widen_as<Format::kE2m1>
                                                     : widen_as<Format::kE4m3>;
  run(matrix, index, start, count, out);
}

}  // namespace specjax::SPECJAX_ISA
