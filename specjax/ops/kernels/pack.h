// Moving a matrix into panels, and rows back out of them.
#pragma once

#include "coded.h"
#include "rounding.h"
#include "threads.h"

namespace specjax::SPECJAX_ISA {

template <int Bytes>
struct Unsigned {
  using Type = uint32_t;
};
template <>
struct Unsigned<2> {
  using Type = uint16_t;
};

// A square of kWidth rows at a time. Dealing its halves together log2(kWidth) times transposes it,
// and is a loop that every compiler turns into vector shuffles.
template <class T>
void copy_panel(const T* const* rows, int64_t count, int64_t inputs, T* panel) {
  constexpr int half = kWidth * kWidth / 2;
  alignas(64) typename Unsigned<sizeof(T)>::Type squares[2][2 * half];
  for (int64_t start = 0; start < inputs; start += kWidth) {
    const int64_t size = min<int64_t>(kWidth, inputs - start);
    if (count < kWidth || size < kWidth) __builtin_memset(squares, 0, sizeof squares[0]);
    for (int row = 0; row < count; ++row) {
      auto* line = squares[0] + T::at(0, row) * kWidth;
      __builtin_prefetch(rows[row] + start + 4 * kWidth);
      size == kWidth ? __builtin_memcpy(line, rows[row] + start, kWidth * sizeof(T))
                     : __builtin_memcpy(line, rows[row] + start, size * sizeof(T));
    }
    int from = 0;
    SPECJAX_UNROLL for (int dealt = 1; dealt < kWidth; dealt *= 2, from ^= 1) {
      for (int i = 0; i < half; ++i) {
        squares[from ^ 1][2 * i] = squares[from][i];
        squares[from ^ 1][2 * i + 1] = squares[from][half + i];
      }
    }
    __builtin_memcpy(panel + start * kWidth, squares[from], size * kWidth * sizeof(T));
  }
}

template <class T>
void quantize_panel(const T* const* rows, int64_t count, int64_t inputs, Int8* panel,
                    float* scales) {
  const int64_t depth = round_up(inputs, kGroup);
  auto* wide = static_cast<float*>(scratch(Use::kRow, depth * sizeof(float)));
  auto* narrow = static_cast<int8_t*>(scratch(Use::kTask, kWidth * depth));
  const Float32* fours[kWidth];  // Four int8 move together, as the bits of one float would.
  for (int row = 0; row < count; ++row) {
    for (int64_t k = 0; k < inputs; ++k) wide[k] = rows[row][k].to_float();
    for (int64_t k = inputs; k < depth; ++k) wide[k] = 0;
    for (int64_t k = 0; k < depth; k += kGroup) spread(wide + k, wide + k);
    int8_t* values = narrow + row * depth;
    scales[row] = quantize(wide, depth, values);
    for (int64_t k = 0; k < depth; ++k) values[k] ^= kDotOffset;
    fours[row] = reinterpret_cast<const Float32*>(values);
  }
  copy_panel(fours, count, depth / 4, reinterpret_cast<Float32*>(panel));
}

// Rounds one group of each of kLanes outputs, in units of their scales, as `Int4.pack` does in
// formats/int4.py. Leaves the levels in `x`, and returns the factors.
inline Floats round_group(Floats* x) {
  Floats peak = {}, power = {}, best = {}, least = splat(__builtin_inff());
  for (int i = 0; i < Int4::kShared; ++i) {
    peak = abs(x[i]) > abs(peak) ? x[i] : peak;
    power = fma(x[i], x[i] * (1.0f / Int4::kShared), power);
  }
  const auto level = [](Floats x) { return min(splat(7.0f), max(splat(-8.0f), round(x))); };
  constexpr float reaches[] = {7.0f, 7.6f, 7.9f, 8.1f, 8.3f, 8.7f};
  for (float reach : reaches) {
    const Floats size = min(splat(127.0f), max(splat(1.0f), ceil(abs(peak) / reach)));
    const Floats factor = peak > 0 ? -size : size, inverse = 1.0f / factor;
    Floats error = {};
    SPECJAX_UNROLL for (int i = 0; i < Int4::kShared; ++i) {
      const Floats miss = fma(level(x[i] * inverse), factor, -x[i]);
      error = fma(miss * miss, fma(x[i], x[i], power), error);
    }
    best = error < least ? factor : best;
    least = min(least, error);
  }
  const Floats inverse = 1.0f / best;
  for (int i = 0; i < Int4::kShared; ++i) x[i] = level(x[i] * inverse);
  return best;
}

// Rounds the span of kLanes outputs that starts at input k. `read` gives one input's weights.
template <class Read>
SPECJAX_INLINE void quantize_span(Read read, int64_t k, int output, Int4* panel) {
  Words lanes[Int4::kSpan / 8] = {};
  SPECJAX_UNROLL for (int start = 0; start < Int4::kSpan; start += Int4::kShared) {
    Floats x[Int4::kShared];
    for (int i = 0; i < Int4::kShared; ++i) x[i] = read(k + start + i);
    const Bytes factors = to_bytes(round_group(x));
    for (int i = 0; i < kLanes; ++i)
      panel[Int4::factor_at(k + start, output + i)].bits = factors[i];
    SPECJAX_UNROLL for (int i = 0; i < Int4::kShared; ++i) {
      const int turn = Int4::turn(start + i), shift = turn % 4 * 8 + Int4::shift(start + i);
      lanes[turn / 8] |= (Words)(__builtin_convertvector(x[i], Ints) + 8) << shift;
    }
  }
  for (int i = 0; i < Int4::kSpan / 8; ++i)
    store(panel + Int4::at(k, output) + 4 * i * kWidth, lanes[i]);
}

// The rows go into a panel of their own format first, which gives each output a lane.
template <class T>
void quantize_panel(const T* const* rows, int64_t count, int64_t inputs, Int4* panel,
                    float* scales) {
  auto* plain = static_cast<T*>(scratch(Use::kTask, extent<T>(inputs) * sizeof(T)));
  copy_panel(rows, count, inputs, plain);
  for (int half = 0; half < 2; ++half) {
    const auto read = [&](int64_t k) {
      Floats both[2] = {};
      if (k < inputs) T::widen(plain + k * kWidth, both);
      return half ? both[1] : both[0];
    };
    Floats peak = {}, poison = {};
    for (int64_t k = 0; k < inputs; ++k) peak = max(peak, abs(read(k))), poison += read(k) * 0.0f;
    const Floats scale = peak / (8 * 127.0f) + poison, inverse = 1.0f / scale;
    store_some(scales + half * kLanes, scale, count - half * kLanes);
    const auto scaled = [&](int64_t k) {
      return scale >= 0x1p-126f ? read(k) * inverse : Floats{};
    };
    for (int64_t k = 0; k < round_up(inputs, kGroup); k += Int4::kSpan)
      quantize_span(scaled, k, half * kLanes, panel);
  }
}

// Takes the address of each row. `into` has the rows' own format, or an integer one.
inline void pack(const void* const* rows, Format format, const Matrix& into) {
  with_float_format(format, [&](auto t) {
    using T = decltype(t);
    parallel_for(ceil_div(into.outputs, kWidth), [&](int64_t panel) {
      const int64_t start = panel * kWidth, count = min<int64_t>(kWidth, into.outputs - start);
      const auto* from = reinterpret_cast<const T* const*>(rows) + start;
      if (into.format == Format::kInt8) {
        quantize_panel(from, count, into.inputs, panel_of<Int8>(into, panel), into.scales + start);
      } else if (into.format == Format::kInt4) {
        quantize_panel(from, count, into.inputs, panel_of<Int4>(into, panel), into.scales + start);
      } else {
        copy_panel(from, count, into.inputs, panel_of<T>(into, panel));
      }
    });
  });
}

// Ids outside the matrix are clipped.
inline void take_rows(const Matrix& matrix, const int32_t* ids, int64_t count, float* out) {
  for (int64_t i = 0; is_coded(matrix.format) && i < count; ++i) {
    const int64_t id = max<int64_t>(0, min<int64_t>(ids[i], matrix.outputs - 1));
    for (int64_t start = 0; start < matrix.inputs; start += kGroup) {
      float wide[kGroup * kWidth];
      const int64_t size = min<int64_t>(kGroup, matrix.inputs - start);
      widen(matrix, id / kWidth, start, size, wide);
      for (int64_t k = 0; k < size; ++k)
        out[i * matrix.inputs + start + k] = wide[k * kWidth + id % kWidth];
    }
  }
  with_format(matrix.format, [&](auto t) {
    using T = decltype(t);
    for (int64_t i = 0; i < count; ++i, out += matrix.inputs) {
      const int64_t id = max<int64_t>(0, min<int64_t>(ids[i], matrix.outputs - 1));
      const T* panel = panel_of<T>(matrix, id / kWidth);
      for (int64_t start = 0; start < matrix.inputs; start += kGroup) {
        float group[kGroup];
        for (int64_t k = 0; k < min<int64_t>(kGroup, depth_of(matrix) - start); ++k)
          group[k] = weight_at(panel, start + k, id % kWidth);
        if (matrix.format == Format::kInt8) spread(group, group);
        for (int64_t k = 0; k < min<int64_t>(kGroup, matrix.inputs - start); ++k)
          out[start + k] = matrix.scales ? group[k] * matrix.scales[id] : group[k];
      }
    }
  });
}

}  // namespace specjax::SPECJAX_ISA
