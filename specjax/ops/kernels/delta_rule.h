// The gated delta rule, one token at a time. ops/delta_rule.py defines it.
//
// A token takes the same step whether it is new or replayed, so the bits of a state do not depend
// on how the text was cut into passes.
#pragma once

#include "prologue.h"
#include "threads.h"

namespace specjax::SPECJAX_ISA {

struct Plan {
  int32_t start, fold, first, end, offset, fresh;
};

// Scales a head to this length.
inline void to_length(const float* x, int64_t size, float length, float* out) {
  const float squares = mean(x, size, [](Floats v) { return v * v; }) * size;
  const float factor = length / __builtin_sqrtf(squares + 1e-6f);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor;
}

struct Step {
  const float *query, *key, *value;
  float decay, strength;
};

// Reads the state `from` and writes the next one `to`, which may be the same. A column of the state
// depends on no other, so each strip of `Vectors` vectors is finished while it is in L1.
template <int Vectors>
SPECJAX_INLINE void strip(const DeltaRule& job, const Step& step, int64_t column, const float* from,
                          float* to, float* out) {
  const int64_t size = job.value_size, left = Vectors > 1 ? kLanes : size - column;
  const auto at = [&](int64_t i, int v) { return i * size + column + v * kLanes; };
  Floats delta[Vectors] = {}, read[Vectors] = {};
  for (int64_t i = 0; i < job.key_size; ++i)
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) delta[v] =
        fma(load_some(from + at(i, v), left), splat(step.key[i]), delta[v]);
  SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) delta[v] =
      step.strength * (load_some(step.value + at(0, v), left) - step.decay * delta[v]);
  for (int64_t i = 0; i < job.key_size; ++i) {
    SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats old = load_some(from + at(i, v), left);
      const Floats next = fma(delta[v], splat(step.key[i]), step.decay * old);
      store_some(to + at(i, v), next, left);
      read[v] = fma(next, splat(step.query[i]), read[v]);
    }
  }
  SPECJAX_UNROLL for (int v = 0; v < Vectors; ++v) store_some(out + at(0, v), read[v], left);
}

inline void one_head(const DeltaRule& job, int64_t row, int64_t head) {
  const Plan plan = load<Plan>(job.plan + row * sizeof(Plan) / sizeof(int32_t));
  const int64_t keys = job.key_heads * job.key_size, values = job.value_heads * job.value_size;
  const int64_t record = keys + values + 2 * job.value_heads, area = job.key_size * job.value_size;
  const int64_t key_at = head / (job.value_heads / job.key_heads) * job.key_size;
  const int64_t floats = area + 2 * job.key_size + job.value_size;
  auto* unsaved = static_cast<float*>(scratch(Use::kTask, floats * sizeof(float)));
  float *query = unsaved + area, *key = query + job.key_size, *read = key + job.key_size;
  float* state = job.states + (row * job.value_heads + head) * area;
  if (plan.fresh) __builtin_memset(state, 0, area * sizeof(float));
  __builtin_memset(query, 0, job.key_size * sizeof(float));

  for (int64_t position = plan.start; position < plan.end; ++position) {
    const bool is_new = position >= plan.first;
    const int64_t slot = min(job.tokens - 1, plan.offset + position - plan.first);
    const float* own = is_new ? job.inputs + (row * job.tokens + slot) * (keys + record) + keys
                              : job.recent + (row * job.ring + position % job.ring) * record;
    if (is_new)
      to_length(own - keys + key_at, job.key_size, 1 / __builtin_sqrtf(job.key_size), query);
    to_length(own + key_at, job.key_size, 1, key);
    const float* rates = own + keys + values + head;
    const Step step = {query, key, own + keys + head * job.value_size, __builtin_expf(rates[0]),
                       rates[job.value_heads]};
    float* next = position < plan.fold ? state : unsaved;
    int64_t column = 0;
    for (; column + 4 * kLanes <= job.value_size; column += 4 * kLanes)
      strip<4>(job, step, column, state, next, read);
    for (; column < job.value_size; column += kLanes)
      strip<1>(job, step, column, state, next, read);
    state = next;
    if (is_new)
      rms_norm(read, job.value_size, job.norm_scale, job.epsilon,
               job.out + (row * job.tokens + slot) * values + head * job.value_size);
  }
}

inline void delta_rule(const DeltaRule& job) {
  const int64_t heads = job.batch * job.value_heads;
  __builtin_memset(job.out, 0, heads * job.tokens * job.value_size * sizeof(float));
  parallel_for(heads, [&](int64_t i) { one_head(job, i / job.value_heads, i % job.value_heads); });
}

}  // namespace specjax::SPECJAX_ISA
