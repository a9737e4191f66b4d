// Moving a matrix into panels, and rows back out of them.
#pragma once

#include "prologue.h"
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
    int32_t total;
    scales[row] = quantize(wide, depth, narrow + row * depth, &total);
    fours[row] = reinterpret_cast<const Float32*>(narrow + row * depth);
  }
  copy_panel(fours, count, depth / 4, reinterpret_cast<Float32*>(panel));
}

// Takes the address of each row. `into` has the rows' own format, or int8.
inline void pack(const void* const* rows, Format format, const Matrix& into) {
  with_float_format(format, [&](auto t) {
    using T = decltype(t);
    parallel_for(ceil_div(into.outputs, kWidth), [&](int64_t panel) {
      const int64_t start = panel * kWidth, count = min<int64_t>(kWidth, into.outputs - start);
      const auto* from = reinterpret_cast<const T* const*>(rows) + start;
      const int64_t offset = start * depth_of(into);
      if (into.format == Format::kInt8) {
        quantize_panel(from, count, into.inputs, static_cast<Int8*>(into.panels) + offset,
                       into.scales + start);
      } else {
        copy_panel(from, count, into.inputs, static_cast<T*>(into.panels) + offset);
      }
    });
  });
}

// Ids outside the matrix are clipped.
inline void take_rows(const Matrix& matrix, const int32_t* ids, int64_t count, float* out) {
  with_format(matrix.format, [&](auto t) {
    using T = decltype(t);
    for (int64_t i = 0; i < count; ++i, out += matrix.inputs) {
      const int64_t id = max<int64_t>(0, min<int64_t>(ids[i], matrix.outputs - 1));
      const T* panel =
          static_cast<const T*>(matrix.panels) + id / kWidth * kWidth * depth_of(matrix);
      for (int64_t start = 0; start < matrix.inputs; start += kGroup) {
        float group[kGroup];
        for (int64_t k = 0; k < min<int64_t>(kGroup, depth_of(matrix) - start); ++k)
          group[k] = panel[T::at(start + k, id % kWidth)].to_float();
        if (matrix.scales) spread(group, group);
        for (int64_t k = 0; k < min<int64_t>(kGroup, matrix.inputs - start); ++k)
          out[start + k] = matrix.scales ? group[k] * matrix.scales[id] : group[k];
      }
    }
  });
}

}  // namespace specjax::SPECJAX_ISA
