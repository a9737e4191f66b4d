// What happens to a row on its way into a linear layer: a norm or an activation, then rounding.
#pragma once

#include "multiply.h"

namespace specjax::SPECJAX_ISA {

template <class Term>
SPECJAX_INLINE float mean(const float* x, int64_t size, Term term) {
  Floats total = {};
  for (int64_t i = 0; i < size; i += kLanes)
    total += first(size - i, term(load_some(x + i, size - i)), 0.0f);
  return sum(total) / size;
}

SPECJAX_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

// The tanh form, since (1 + tanh(z)) / 2 = sigmoid(2 z).
SPECJAX_INLINE Floats gelu(Floats x) {
  return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
}

// `out` may be `x`.
inline void rms_norm(const float* x, int64_t size, const float* scale, float epsilon, float* out) {
  const float power = mean(x, size, [](Floats v) { return v * v; });
  const float factor = 1.0f / __builtin_sqrtf(power + epsilon);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor * scale[i];
}

// Writes the row's inputs to `out`, and zeros up to the next multiple of kGroup.
inline void apply_prologue(const Linear& job, int64_t row, float* out) {
  const int64_t size = job.weight.inputs;
  const bool gated = job.prologue == Prologue::kSwiglu || job.prologue == Prologue::kGeglu;
  const float* x = job.x + row * size * (gated ? 2 : 1);
  const auto write = [&](auto value) {
    for (int64_t i = 0; i < round_up(size, kGroup); i += kLanes) {
      const auto read = [&](const float* from) { return load_some(from + i, size - i); };
      store(out + i, first(size - i, value(read), 0.0f));
    }
  };

  switch (job.prologue) {
    case Prologue::kNone:
      return write([&](auto read) { return read(x); });
    case Prologue::kSwiglu:
      return write([&](auto read) { return read(x) * sigmoid(read(x)) * read(x + size); });
    case Prologue::kGelu:
      return write([&](auto read) { return gelu(read(x)); });
    case Prologue::kGeglu:
      return write([&](auto read) { return gelu(read(x)) * read(x + size); });
    case Prologue::kRmsNorm:
    case Prologue::kLayerNorm:
      const bool centred = job.prologue == Prologue::kLayerNorm;
      const float centre = centred ? mean(x, size, [](Floats v) { return v; }) : 0.0f;
      const float variance = mean(x, size, [&](Floats v) { return (v - centre) * (v - centre); });
      const float factor = 1.0f / __builtin_sqrtf(variance + job.epsilon);
      return write([&](auto read) {
        const Floats scaled = (read(x) - centre) * factor * read(job.norm_scale);
        return job.norm_bias ? scaled + read(job.norm_bias) : scaled;
      });
  }
}

// The Hadamard transform of a group, which is its own inverse and keeps dot products. Inputs and
// weights both pass through it before they are rounded, so that one outlier does not set the step
// for its whole group. `out` may be `x`.
SPECJAX_INLINE void spread(const float* x, float* out) {
  constexpr int vectors = kGroup / kLanes;
  static_assert(kGroup == 8 * 8);
  Floats v[vectors];
  SPECJAX_UNROLL for (int j = 0; j < vectors; ++j) {
    v[j] = load(x + j * kLanes) * (1.0f / 8);
    SPECJAX_UNROLL for (int bit = 1; bit < kLanes; bit *= 2) {
      Floats partner, sign;
      SPECJAX_UNROLL for (int i = 0; i < kLanes; ++i) {
        partner[i] = v[j][i ^ bit];
        sign[i] = i & bit ? -1.0f : 1.0f;
      }
      v[j] = fma(v[j], sign, partner);
    }
  }
  SPECJAX_UNROLL for (int bit = 1; bit < vectors; bit *= 2) {
    SPECJAX_UNROLL for (int j = 0; j < vectors; ++j) {
      if (j & bit) continue;
      const Floats low = v[j], high = v[j | bit];
      v[j] = low + high;
      v[j | bit] = low - high;
    }
  }
  SPECJAX_UNROLL for (int j = 0; j < vectors; ++j) store(out + j * kLanes, v[j]);
}

// Rounds `count` floats, a multiple of kLanes, to int8 and returns their scale.
// The scale is NaN unless all are finite, so that rounding cannot hide an overflow.
SPECJAX_INLINE float quantize(const float* x, int64_t count, int8_t* out, int32_t* total) {
  Floats peak = {}, poison = {}, totals = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    peak = max(peak, abs(load(x + i)));
    poison += load(x + i) * 0.0f;
  }
  const float scale = largest(peak) / 127 + sum(poison);
  const float inverse = scale >= 0x1p-126f ? 1 / scale : 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats rounded = inverse > 0 ? round(load(x + i) * inverse) : Floats{};
    totals += rounded;
    store(out + i, __builtin_convertvector(__builtin_convertvector(rounded, Ints), Bytes));
  }
  *total = sum(totals);
  return scale;
}

template <class T>
SPECJAX_INLINE void fill(Inputs<T>& block, const float* x, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(block.values + i, load(x + i));
}

SPECJAX_INLINE void fill(Inputs<Int8>& block, const float* x, int64_t count) {
  for (int group = 0; group < count / kGroup; ++group) {
    int32_t total;
    float even[kGroup];
    spread(x + group * kGroup, even);
    block.scales[group] = quantize(even, kGroup, block.values + group * kGroup, &total);
    block.offsets[group] = -kDotOffset * total;
  }
}

}  // namespace specjax::SPECJAX_ISA
