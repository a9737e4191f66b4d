// Moving a matrix into panels, and rows back out of them.
#pragma once

#include "prologue.h"
#include "threads.h"

namespace specjax::SPECJAX_ISA {

template <class T>
void copy_panel(const T* rows, int64_t count, int64_t inputs, T* panel) {
  // A cache line of each row at a time: rows a power of two apart compete for the same sets.
  constexpr int64_t step = 64 / sizeof(T);
  for (int64_t start = 0; start < inputs; start += step)
    for (int row = 0; row < kWidth; ++row)
      for (int64_t k = start; k < min(start + step, inputs); ++k)
        panel[T::at(k, row)] = row < count ? rows[row * inputs + k] : T{};
}

template <class T>
void quantize_panel(const T* rows, int64_t count, int64_t inputs, Int8* panel, float* scales) {
  const int64_t depth = round_up(inputs, kGroup);
  auto* wide = static_cast<float*>(scratch(Use::kRow, depth * sizeof(float)));
  auto* narrow = static_cast<int8_t*>(scratch(Use::kTask, depth));
  __builtin_memset(wide, 0, depth * sizeof(float));
  if (count < kWidth) __builtin_memset(panel, 0, depth * kWidth);
  for (int row = 0; row < count; ++row) {
    for (int64_t k = 0; k < inputs; ++k) wide[k] = rows[row * inputs + k].to_float();
    int32_t total;
    scales[row] = quantize(wide, depth, narrow, &total);
    for (int64_t k = 0; k < depth; k += 4)
      store(panel + Int8::at(k, row), load<int32_t>(narrow + k));
  }
}

// `into` has the rows' own format, or int8.
inline void pack(const void* rows, Format format, const Matrix& into) {
  with_float_format(format, [&](auto t) {
    using T = decltype(t);
    parallel_for(ceil_div(into.outputs, kWidth), [&](int64_t panel) {
      const int64_t start = panel * kWidth, count = min<int64_t>(kWidth, into.outputs - start);
      const T* from = static_cast<const T*>(rows) + start * into.inputs;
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
      const float scale = matrix.scales ? matrix.scales[id] : 1.0f;
      for (int64_t k = 0; k < matrix.inputs; ++k)
        out[k] = panel[T::at(k, id % kWidth)].to_float() * scale;
    }
  });
}

}  // namespace specjax::SPECJAX_ISA
