// The number formats of a panel, and where each keeps the weight of an input and an output.
#pragma once

#include "kernels.h"
#include "simd.h"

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
  float to_float() const { return value; }
};

// The inputs that a panel holds, padding included.
SPECJAX_INLINE int64_t depth_of(const Matrix& matrix) {
  return matrix.format == Format::kInt8 ? round_up(matrix.inputs, kGroup) : matrix.inputs;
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
  format == Format::kInt8 ? function(Int8{}) : with_float_format(format, function);
}

}  // namespace specjax::SPECJAX_ISA
