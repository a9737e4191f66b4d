// The number formats of a panel, and where each keeps the weight of an input and an output.
#pragma once

#include "dots.h"
#include "kernels.h"

namespace specjax::SPECJAX_ISA {

constexpr int kWidth = 2 * kLanes;

struct Float32 {
  float value;

  static int64_t at(int64_t input, int output) { return input * kWidth + output; }
  static Float32 from(float x) { return {x}; }
  float to_float() const { return value; }
  static SPECJAX_INLINE void widen(const Float32* w, Floats* out) {
    out[0] = load(w);
    out[1] = load(w + kLanes);
  }
};

// The two halves of a panel are interleaved, so that a shift and a mask widen them.
struct Bfloat16 {
  uint16_t bits;

  static int64_t at(int64_t input, int output) {
    return input * kWidth + output % kLanes * 2 + output / kLanes;
  }
  static Bfloat16 from(float x) {
    const auto wide = load<uint32_t>(&x);
    return {uint16_t(x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
  float to_float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    return load<float>(&wide);
  }
  static SPECJAX_INLINE void widen(const Bfloat16* w, Floats* out) {
    const auto pairs = load<Words>(w);
    out[0] = (Floats)(pairs << 16);
    out[1] = (Floats)(pairs & 0xffff0000);
  }
};

struct Float16 {
  uint16_t bits;

  static int64_t at(int64_t input, int output) { return Float32::at(input, output); }
  static Float16 from(float x) {
    const auto wide = load<uint32_t>(&x);
    const uint32_t sign = wide >> 16 & 0x8000, size = wide & 0x7fffffff;
    const float magnitude = __builtin_fabsf(x);
    if (x != x) return {0x7e00};
    if (magnitude >= 65520.0f) return {uint16_t(sign | 0x7c00)};
    if (magnitude < 0x1p-14f) return {uint16_t(sign | int(round(splat(magnitude * 0x1p24f))[0]))};
    return {uint16_t(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13)};
  }
  float to_float() const { return widen_float16(Halves{bits})[0]; }
  static SPECJAX_INLINE void widen(const Float16* w, Floats* out) {
    out[0] = widen_float16(load<Halves>(w));
    out[1] = widen_float16(load<Halves>(w + kLanes));
  }
};

// Four inputs of one output share a lane, as the integer dot product takes them.
struct Int8 {
  int8_t value;

  static int64_t at(int64_t input, int output) {
    return (input / 4 * kWidth + output) * 4 + input % 4;
  }
  float to_float() const { return int8_t(value ^ kDotOffset); }
};

// A weight is a level from -8 to 7, times a signed byte that is its group's factor, times its
// output's scale. formats/int4.py defines the rounding.
//
// A panel is a run of spans, each of as many inputs as one lane sums before its factors apply. A
// span has its levels, plus 8 and two to a byte, and then its factors.
struct Int4 {
  uint8_t bits;

  static constexpr int kShared = 16;  // The inputs of a group.
  static constexpr int kGroups = kPairs ? 2 : 1, kSpan = kGroups * kShared;
  static constexpr int kLevelBytes = kSpan / 2 * kWidth;
  static constexpr int kSpanBytes = kLevelBytes + kGroups * kWidth;

  // An input's turn in its span. Where a lane sums two groups, they alternate in pairs.
  static constexpr int turn(int input) {
    return input % kShared / 2 * 2 * kGroups + input % kSpan / kShared * 2 + input % 2;
  }
  // Of eight turns, the first four take the low halves of a lane's bytes, and the rest the high.
  static int64_t at(int64_t input, int output) {
    const int place = turn(input % kSpan);
    return input / kSpan * kSpanBytes + (place / 8 * kWidth + output) * 4 + place % 4;
  }
  static constexpr int shift(int64_t input) { return turn(input % kSpan) / 4 % 2 * 4; }
  static int64_t factor_at(int64_t input, int output) {
    return input / kSpan * kSpanBytes + kLevelBytes + output * kGroups + input % kSpan / kShared;
  }
};

// How many values of T a panel has for so many inputs.
template <class T>
constexpr int64_t extent(int64_t inputs) {
  return inputs * kWidth;
}
template <>
constexpr int64_t extent<Int4>(int64_t inputs) {
  return inputs / Int4::kSpan * Int4::kSpanBytes;
}

// One weight of a panel, before its output's scale.
template <class T>
SPECJAX_INLINE float weight_at(const T* panel, int64_t input, int output) {
  return panel[T::at(input, output)].to_float();
}
SPECJAX_INLINE float weight_at(const Int4* panel, int64_t input, int output) {
  const int level = (panel[Int4::at(input, output)].bits >> Int4::shift(input) & 15) - 8;
  return level * int8_t(panel[Int4::factor_at(input, output)].bits);
}

// The inputs that a panel holds, padding included.
SPECJAX_INLINE int64_t depth_of(const Matrix& matrix) {
  return matrix.scales ? round_up(matrix.inputs, kGroup) : matrix.inputs;
}

template <class T>
SPECJAX_INLINE T* panel_of(const Matrix& matrix, int64_t index) {
  return static_cast<T*>(matrix.panels) + index * extent<T>(depth_of(matrix));
}

// Calls `function` with a value of the format's type.
template <class Function>
SPECJAX_INLINE void with_float_format(Format format, Function function) {
  if (format == Format::kFloat32) function(Float32{});
  if (format == Format::kBfloat16) function(Bfloat16{});
  if (format == Format::kFloat16) function(Float16{});
}

template <class Function>
SPECJAX_INLINE void with_format(Format format, Function function) {
  if (format == Format::kInt8) function(Int8{});
  if (format == Format::kInt4) function(Int4{});
  with_float_format(format, function);
}

// The matrix without its first outputs, which are whole panels.
inline Matrix rows_from(Matrix matrix, int64_t start) {
  if (is_coded(matrix.format))
    matrix.panels = static_cast<uint32_t*>(matrix.panels) + start * matrix.depth;
  with_format(matrix.format,
              [&](auto t) { matrix.panels = panel_of<decltype(t)>(matrix, start / kWidth); });
  if (matrix.scales) matrix.scales += start;
  matrix.outputs -= start;
  return matrix;
}

}  // namespace specjax::SPECJAX_ISA
