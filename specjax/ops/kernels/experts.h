// A mixture of experts. Each expert that some row chose is read once, for all the rows that did.
//
// A row's experts are summed in the order of their numbers, so its bits do not depend on the
// other rows.
#pragma once

#include "linear.h"

namespace specjax::SPECJAX_ISA {

// Marks an expert that a row did not choose. A chosen one's weight is 0 or more, or NaN.
constexpr float kUnchosen = -1;

// The softmax of the router's logits, for the `chosen` largest. A tie goes to the first.
inline void route(const Experts& job, const float* logits, float* weights) {
  for (int64_t e = 0; e < job.count; ++e) weights[e] = kUnchosen;
  float peak = 0, total = 0;
  for (int64_t turn = 0; turn < job.chosen; ++turn) {
    int64_t best = -1;
    for (int64_t e = 0; e < job.count; ++e)
      if (weights[e] == kUnchosen && (best < 0 || logits[e] > logits[best])) best = e;
    if (turn == 0) peak = logits[best];
    total += weights[best] = __builtin_expf(logits[best] - peak);
  }
  for (int64_t e = 0; !job.normalized && e < job.count; ++e)
    if (weights[e] == kUnchosen) total += __builtin_expf(logits[e] - peak);
  for (int64_t e = 0; e < job.count; ++e)
    if (weights[e] != kUnchosen) weights[e] /= total;
}

// Runs `job` with `size` of its matrix's outputs, from `first`, and leaves them as [rows, size].
// The panels that hold them may start earlier, so `job.out` needs room for a panel more in a row.
inline void some_outputs(Linear job, int64_t first, int64_t size) {
  const int64_t skipped = first % kWidth, start = first - skipped;
  job.weight = rows_from(job.weight, start);
  job.weight.outputs = skipped + size;
  if (job.bias) job.bias += start;
  linear(job);
  for (int64_t row = 0; skipped && row < job.rows; ++row)
    __builtin_memmove(job.out + row * size, job.out + row * (skipped + size) + skipped,
                      size * sizeof(float));
}

inline void experts(const Experts& job) {
  const int64_t width = job.up.inputs, hidden = 2 * job.down.inputs;
  const int64_t most = min<int64_t>(job.rows, kSlabRows), wide = most * (width + kWidth);
  const int64_t floats = job.rows * job.count + wide + most * (hidden + kWidth);
  auto* weights = static_cast<float*>(scratch(Use::kExperts, floats * sizeof(float)));
  float *outer = weights + job.rows * job.count, *inner = outer + wide;
  for (int64_t row = 0; row < job.rows; ++row)
    if (job.live[row]) route(job, job.logits + row * job.count, weights + row * job.count);
  __builtin_memcpy(job.out, job.residual, job.rows * width * sizeof(float));

  bool live[kSlabRows];
  int64_t rows[kSlabRows];
  for (bool& each : live) each = true;
  const auto run = [&](int64_t expert, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      __builtin_memcpy(outer + i * width, job.x + rows[i] * width, width * sizeof(float));
    some_outputs({job.up, count, outer, live, Prologue::kRmsNorm, job.epsilon, 0, 1, job.norm_scale,
                  nullptr, job.up_bias, nullptr, nullptr, inner},
                 expert * hidden, hidden);
    some_outputs({job.down, count, inner, live, job.activation, 0, 0, job.gain, nullptr, nullptr,
                  job.down_bias, nullptr, nullptr, outer},
                 expert * width, width);
    for (int64_t i = 0; i < count; ++i) {
      const float weight =
          weights[rows[i] * job.count + expert] * (job.scales ? job.scales[expert] : 1);
      float* __restrict out = job.out + rows[i] * width;
      for (int64_t k = 0; k < width; ++k) out[k] += weight * outer[i * width + k];
    }
  };
  for (int64_t expert = 0; expert < job.count; ++expert) {
    int64_t count = 0;
    for (int64_t row = 0; row < job.rows; ++row) {
      if (job.live[row] && weights[row * job.count + expert] != kUnchosen) rows[count++] = row;
      if (count == kSlabRows || (count > 0 && row + 1 == job.rows)) run(expert, count), count = 0;
    }
  }
}

}  // namespace specjax::SPECJAX_ISA
