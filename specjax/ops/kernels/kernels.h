// What the kernels compute, free of XLA's types and of any one instruction set.
#pragma once

#include <cstdint>

namespace specjax {

// The numbers are shared with native.py.
enum class Format : int32_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kInt4,
  kUint4,
  kUint8,
  kE2m1,
  kE4m3
};
enum class Prologue : int32_t { kNone, kRmsNorm, kLayerNorm, kSwiglu, kGelu, kGeglu, kClamped };

// Whether a matrix was published quantised. See coded.h.
constexpr bool is_coded(Format format) { return format >= Format::kUint4; }

// Rows of integer weights are padded to this many inputs, which is also how many share a scale
// when they are rounded for int8 weights.
constexpr int kGroup = 64;

// A matrix [outputs, inputs] stored as panels [ceil(outputs / width), depth, width], so that one
// pass down a panel reads memory in order and yields `width` outputs.
struct Matrix {
  Format format;
  void* panels;
  float* scales;  // One for each output; integer formats only.
  int64_t outputs, inputs;
  int64_t depth = 0;  // The words that a panel has for each output; coded formats only.
};

// out = residual + after(gain * (prologue(x) @ weight.T + bias)) for live rows, and else zero.
struct Linear {
  Matrix weight;
  int64_t rows;
  const float* x;
  const bool* live;
  Prologue prologue;
  float epsilon, after_epsilon, gain;
  // Each may be null. `after` is the scale of an RMSNorm.
  const float *norm_scale, *norm_bias, *bias, *after, *residual;
  float* out;
};

// out = residual + gain * the weighted sum of each live row's chosen experts. See ops/experts.py.
struct Experts {
  Matrix up, down;  // Each expert has a run of the outputs.
  int64_t rows, count, chosen;
  const float* x;       // [rows, up.inputs]
  const float* logits;  // [rows, count]
  const bool* live;
  bool normalized;
  Prologue activation;
  float epsilon, gain;
  const float *norm_scale, *residual;
  const float *up_bias, *down_bias, *scales;  // Each may be null.
  float* out;
};

// The gated delta rule over a run of each row's steps. See ops/delta_rule.py.
struct DeltaRule {
  int64_t batch, tokens, key_heads, value_heads, key_size, value_size, ring;
  const float* inputs;  // [batch, tokens, queries | keys | values | log decays | strengths]
  const float* recent;  // [batch, ring, keys | values | log decays | strengths], by position
  const int32_t* plan;  // [batch, 6], as `Plan` in ops/replay.py
  const float* norm_scale;
  float epsilon;
  float* states;  // [batch, value_heads, key_size, value_size]
  float* out;     // [batch, tokens, value_heads, value_size]
};

// Rotates, appends to the cache and attends. A token with an index from `limit` on is padding. The
// others are stored at their indices' remainders by the capacity. See ops/block.py.
struct Attention {
  Format format;
  int64_t batch, tokens, heads, kv_heads, head_size, capacity, limit;
  const float* qkv;          // [batch, tokens, heads + 2 * kv_heads, head_size]
  const int32_t* positions;  // [batch, tokens]
  const int32_t* indices;    // [batch, tokens]
  const bool* mask;          // [batch, tokens, tokens], or null for a chain
  const float* frequencies;  // [pairs], or null for no rotation
  int64_t pairs;
  const float *q_norm, *k_norm;  // The scales of an RMSNorm, or null
  const float* sinks;            // [heads] scores that take weight and have no value, or null
  bool value_norm;               // Whether each head's values are normed, with no scale
  bool joint_norms;              // Whether those are over all the heads, and not over each
  float epsilon, scale, magnitude, cap;  // A cap of 0 is none.
  int64_t window;
  void* keys;         // [rows, kv_heads] matrices of [capacity, head_size]
  void* values;       // [rows, kv_heads] matrices of [head_size, capacity]
  int64_t first_row;  // Which of the cache's rows is the batch's first.
  float* out;         // [batch, tokens, heads, head_size]
};

// Entries of a cache that change their index. One with an index outside the cache stays.
struct Move {
  Format format;
  int64_t batch, tokens, kv_heads, head_size, capacity;
  const int32_t *sources, *targets;  // [batch, tokens]
  void *keys, *values;
};

// The kernels as compiled for one instruction set.
struct Kernels {
  int width;
  void (*linear)(const Linear&);
  void (*rms_norm)(const float* x, int64_t size, const float* scale, float epsilon, float* out);
  void (*experts)(const Experts&);
  void (*attention)(const Attention&);
  void (*move)(const Move&);
  void (*delta_rule)(const DeltaRule&);
  void (*pack)(const void* const* rows, Format format, const Matrix& into);
  void (*take_rows)(const Matrix&, const int32_t* ids, int64_t count, float* out);
};

// Null unless the library holds kernels of that name and this processor can run them.
const Kernels* find_kernels(const char* name);

// A Xeon's core reads memory fastest as several streams, and a Zen core as one.
bool prefers_one_stream();

}  // namespace specjax
