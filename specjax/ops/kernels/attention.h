// Attention that reads only the positions that a query can see.
//
// Keys and values are cached as packed matrices, so both of its products are `multiply`.
#pragma once

#include "prologue.h"
#include "threads.h"

namespace specjax::SPECJAX_ISA {

// MAX_HEAD_SIZE in panels.py.
constexpr int kWidestHead = 2 * kBlock;

SPECJAX_INLINE bool is_live(const Attention& job, int64_t token) {
  return job.indices[token] >= 0 && job.indices[token] < job.limit;
}

// Each token's cosines and then its sines, or null.
inline const float* rotations(const Attention& job) {
  if (!job.frequencies) return nullptr;
  const int64_t tokens = job.batch * job.tokens, half = job.pairs;
  auto* table = static_cast<float*>(scratch(Use::kJob, tokens * job.head_size * sizeof(float)));
  for (int64_t token = 0; token < tokens; ++token) {
    if (!is_live(job, token)) continue;
    for (int64_t i = 0; i < half; ++i) {
      const float angle = float(job.positions[token]) * job.frequencies[i];
      table[token * job.head_size + i] = job.magnitude * __builtin_cosf(angle);
      table[token * job.head_size + half + i] = job.magnitude * __builtin_sinf(angle);
    }
  }
  return table;
}

// One key-value head of one row of the batch, with the query heads that share it.
template <class T>
class Head {
 public:
  Head(const Attention& job, const float* rotations, int64_t index)
      : job_(job),
        rotations_(rotations),
        size_(job.head_size),
        head_(index % job.kv_heads),
        start_(index / job.kv_heads * job.tokens),
        matrix_(index + job.first_row * job.kv_heads),
        keys_(static_cast<T*>(job.keys) + matrix_ * round_up(job.capacity, kWidth) * size_),
        values_(static_cast<T*>(job.values) + matrix_ * round_up(size_, kWidth) * job.capacity) {}

  void append_all() const {
    for (int64_t token = start_; token < start_ + job_.tokens; ++token)
      if (is_live(job_, token)) append(token);
  }

  // Takes every `parts`-th tile of the live queries.
  void attend_part(int64_t part, int64_t parts) const {
    const int64_t group = job_.heads / job_.kv_heads;
    Query queries[kTileRows];
    int count = 0;
    int64_t tile = 0;
    const auto flush = [&] {
      if (tile++ % parts == part) attend(queries, count);
      count = 0;
    };
    const Span block = job_.mask ? span() : Span{};
    for (int64_t token = start_; token < start_ + job_.tokens; ++token) {
      const int64_t next = int64_t(job_.positions[token]) + 1;
      const Span own = job_.mask ? block : Span{next, next};
      const int64_t begin = min(own.begin, max<int64_t>(0, next - job_.window));
      for (int64_t head = head_ * group; head < (head_ + 1) * group; ++head) {
        float* out = job_.out + (token * job_.heads + head) * size_;
        if (is_live(job_, token)) {
          queries[count++] = {token, head, begin, own.begin, own.end, out};
        } else if (part == 0) {
          __builtin_memset(out, 0, size_ * sizeof(float));
        }
        if (count == kTileRows) flush();
      }
    }
    if (count > 0) flush();
  }

 private:
  struct Span {
    int64_t begin, end;
  };

  // It sees all of the cache from `begin` to `masked`, and from there to `end` what the mask shows.
  struct Query {
    int64_t token, head, begin, masked, end;
    float* out;
  };

  // The indices that this row's tokens lie within.
  Span span() const {
    Span found{job_.limit, 0};
    for (int64_t token = start_; token < start_ + job_.tokens; ++token) {
      const int64_t index = job_.indices[token];
      if (is_live(job_, token)) found = {min(found.begin, index), max(found.end, index + 1)};
    }
    return found;
  }

  // The lowest index from `from` on that the mask shows to a query, or else the query's end.
  int64_t next_seen(const Query& query, int64_t from) const {
    const bool* shown = job_.mask + query.token * job_.tokens;
    int64_t found = query.end;
    for (int64_t i = 0; i < job_.tokens; ++i)
      if (const int64_t index = job_.indices[start_ + i]; shown[i] && index >= from)
        found = min(found, index);
    return found;
  }

  const float* projection(int64_t token, int64_t head) const {
    return job_.qkv + (token * (job_.heads + 2 * job_.kv_heads) + head) * size_;
  }

  // Norms and rotates a query or a key. The keys' heads follow the queries'.
  void rotate(int64_t token, int64_t head, float* __restrict out) const {
    const bool is_key = head >= job_.heads;
    const float* x = projection(token, head);
    float normed[kWidestHead];
    if (const float* scale = is_key ? job_.k_norm : job_.q_norm) {
      const int64_t heads = !job_.joint_norms ? 1 : is_key ? job_.kv_heads : job_.heads;
      const int64_t before = (head - is_key * job_.heads) % heads * size_;
      const float factor = inverse_rms(x - before, heads * size_, job_.epsilon);
      for (int64_t i = 0; i < size_; ++i) normed[i] = x[i] * factor * scale[before + i];
      x = normed;
    }
    const int64_t half = job_.pairs;
    __builtin_memcpy(out + 2 * half, x + 2 * half, (size_ - 2 * half) * sizeof(float));
    if (!rotations_) return;
    const float *cos = rotations_ + token * size_, *sin = cos + half;
    for (int64_t i = 0; i < half; ++i) {
      out[i] = x[i] * cos[i] - x[half + i] * sin[i];
      out[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
    }
  }

  void append(int64_t token) const {
    const int64_t position = job_.indices[token] % job_.capacity;
    const float* value = projection(token, job_.heads + job_.kv_heads + head_);
    const float factor = job_.value_norm ? inverse_rms(value, size_, job_.epsilon) : 1;
    float key[kWidestHead];
    rotate(token, job_.heads + head_, key);
    for (int64_t i = 0; i < size_; ++i) {
      // A hidden position has weight 0, but 0 times NaN is NaN. So a bad value moves into its key.
      const T stored = T::from(value[i] * factor);
      const bool sound = __builtin_isfinite(stored.to_float());
      keys_[position / kWidth * size_ * kWidth + T::at(i, position % kWidth)] =
          T::from(sound ? key[i] : __builtin_nanf(""));
      values_[i / kWidth * job_.capacity * kWidth + T::at(position, i % kWidth)] =
          sound ? stored : T{};
    }
  }

  // Turns one query's scores, `stride` blocks apart, into weights and returns their sum.
  // The first score is that of the index `origin`.
  float soften(Inputs<T>* scores, int64_t stride, const Query& query, int64_t origin,
               int64_t padded) const {
    const int64_t length = query.end - origin, head = query.head;
    const auto at = [&](int64_t i) { return scores[i / kBlock * stride].values + i % kBlock; };
    // Since tanh(z) = 2 sigmoid(2 z) - 1. The scale is still to come.
    for (int64_t i = 0; job_.cap > 0 && i < length; i += kLanes) {
      const float cap = job_.cap / job_.scale;
      store(at(i), cap * (2.0f * sigmoid(load(at(i)) * (2 / cap)) - 1.0f));
    }
    for (int64_t i = 0; i < query.begin - origin; ++i) *at(i) = -__builtin_inff();
    for (int64_t i = query.masked; i < query.end; ++i)
      for (const int64_t seen = next_seen(query, i); i < seen; ++i)
        *at(i - origin) = -__builtin_inff();
    Floats peaks = splat(-__builtin_inff()), totals = {};
    for (int64_t i = 0; i < length; i += kLanes)
      peaks = max(peaks, first(length - i, load(at(i)), -__builtin_inff()));
    const float peak = largest(peaks);
    for (int64_t i = 0; i < padded; i += kLanes) {
      const Floats weights = first(length - i, exp((load(at(i)) - peak) * job_.scale), 0.0f);
      store(at(i), weights);
      totals += first(query.masked - origin - i, weights, 0.0f);
    }
    // Each of a block's weights joins the lane of its position, and not of its index. A node of a
    // tree then sums as it would in a chain, to the bit.
    for (int64_t i = start_; job_.mask && i < start_ + job_.tokens; ++i)
      if (job_.mask[query.token * job_.tokens + i - start_] && is_live(job_, i))
        totals[uint32_t(job_.positions[i]) % kLanes] += *at(job_.indices[i] - origin);
    return sum(totals) + (job_.sinks ? __builtin_expf(job_.sinks[head] - peak * job_.scale) : 0);
  }

  void attend(const Query* queries, int count) const {
    int64_t longest = 0, origin = job_.limit;
    Inputs<T> rotated[kWidestHead / kBlock][kTileRows];
    for (int i = 0; i < count; ++i) {
      float query[kWidestHead];
      rotate(queries[i].token, queries[i].head, query);
      for (int64_t d = 0; d < size_; d += kBlock)
        __builtin_memcpy(rotated[d / kBlock][i].values, query + d,
                         min<int64_t>(kBlock, size_ - d) * sizeof(float));
      longest = max(longest, queries[i].end);
      origin = min(origin, queries[i].begin);
    }
    // Only whole blocks are skipped, so a sum's order does not depend on the other queries.
    origin -= origin % kBlock;
    longest -= origin;

    constexpr int64_t ahead = kPrefetchBytes / sizeof(T);
    const int64_t bytes = ceil_div(longest, kBlock) * count * sizeof(Inputs<T>);
    auto* scores = static_cast<Inputs<T>*>(__builtin_memset(scratch(Use::kTask, bytes), 0, bytes));
    for (int64_t k = 0; k < longest; k += kBlock) {
      float* sums = scores[k / kBlock * count].values;
      const int64_t panels = ceil_div(min<int64_t>(kBlock, longest - k), kWidth);
      const T* keys = keys_ + (origin + k) % job_.capacity * size_;
      for (int64_t d = 0; d < size_; d += kBlock)
        multiply<T>({rotated[d / kBlock], keys + d * kWidth, size_ * kWidth,
                     min<int64_t>(kBlock, size_ - d), kTilePanels * size_ * kWidth, sums, kBlock},
                    count, panels);
    }

    float totals[kTileRows];
    for (int i = 0; i < count; ++i)
      totals[i] = soften(scores + i, count, queries[i], origin, longest);

    const int64_t columns = round_up(size_, kWidth);
    alignas(64) float mixed[kTileRows * kWidestHead];
    __builtin_memset(mixed, 0, count * columns * sizeof(float));
    for (int64_t k = 0; k < longest; k += kBlock) {
      const Inputs<T>* weights = scores + k / kBlock * count;
      const int64_t depth = min<int64_t>(kBlock, longest - k), stride = job_.capacity * kWidth;
      const T* values = values_ + (origin + k) % job_.capacity * kWidth;
      multiply<T>({weights, values, stride, depth, ahead, mixed, columns}, count, columns / kWidth);
    }
    for (int i = 0; i < count; ++i)
      for (int64_t d = 0; d < size_; ++d) queries[i].out[d] = mixed[i * columns + d] / totals[i];
  }

  const Attention& job_;
  const float* rotations_;
  const int64_t size_, head_, start_, matrix_;
  T *const keys_, *const values_;
};

inline void attention(const Attention& job) {
  const float* table = rotations(job);
  const int64_t heads = job.batch * job.kv_heads;
  const int64_t tiles = ceil_div(job.tokens * (job.heads / job.kv_heads), kTileRows);
  // Where heads are too few to keep the threads busy, several threads share each one's queries.
  const int64_t parts = min(tiles, ceil_div(2 * thread_count(), max<int64_t>(heads, 1)));
  with_float_format(job.format, [&](auto t) {
    using One = Head<decltype(t)>;
    // With no queries there are no parts, and the keys and values are only stored.
    if (parts != 1) parallel_for(heads, [&](int64_t i) { One(job, table, i).append_all(); });
    parallel_for(heads * parts, [&](int64_t i) {
      const One head(job, table, i / parts);
      if (parts == 1) head.append_all();
      head.attend_part(i % parts, parts);
    });
  });
}

}  // namespace specjax::SPECJAX_ISA
