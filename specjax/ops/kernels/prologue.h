// What happens to a row on its way into a linear layer: a norm or an activation.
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

// gpt-oss's activation, with the constants of pointwise.py.
SPECJAX_INLINE Floats clamped_swiglu(Floats gate, Floats value) {
  gate = min(splat(7.0f), gate), value = min(splat(7.0f), max(splat(-7.0f), value));
  return gate * sigmoid(1.702f * gate) * (value + 1.0f);
}

inline float inverse_rms(const float* x, int64_t size, float epsilon) {
  return 1.0f / __builtin_sqrtf(mean(x, size, [](Floats v) { return v * v; }) + epsilon);
}

// `out` may be `x`.
inline void rms_norm(const float* x, int64_t size, const float* scale, float epsilon, float* out) {
  const float factor = inverse_rms(x, size, epsilon);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor * scale[i];
}

// Writes the row's inputs to `out`, and zeros up to the next multiple of kGroup.
inline void apply_prologue(const Linear& job, int64_t row, float* out) {
  const int64_t size = job.weight.inputs;
  const bool gated = job.prologue == Prologue::kSwiglu || job.prologue == Prologue::kGeglu ||
                     job.prologue == Prologue::kClamped;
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
    case Prologue::kClamped:
      for (int64_t i = 0; i < round_up(size, kGroup); i += kLanes) {
        Floats gate = {}, value = {};
        for (int lane = 0; lane < min<int64_t>(kLanes, size - i); ++lane)
          gate[lane] = x[2 * (i + lane)], value[lane] = x[2 * (i + lane) + 1];
        store(out + i, clamped_swiglu(gate, value));
      }
      return;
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

}  // namespace specjax::SPECJAX_ISA
