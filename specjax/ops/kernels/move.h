// Moves entries within a cache of keys and values, in the layout that attention.h gives it.
#pragma once

#include "prologue.h"

namespace specjax::SPECJAX_ISA {

template <class T>
void move_entry(const Move& job, int64_t matrix, int64_t from, int64_t to) {
  const int64_t size = job.head_size;
  T* keys = static_cast<T*>(job.keys) + matrix * round_up(job.capacity, kWidth) * size;
  T* values = static_cast<T*>(job.values) + matrix * round_up(size, kWidth) * job.capacity;
  for (int64_t i = 0; i < size; ++i) {
    keys[to / kWidth * size * kWidth + T::at(i, to % kWidth)] =
        keys[from / kWidth * size * kWidth + T::at(i, from % kWidth)];
    T* part = values + i / kWidth * job.capacity * kWidth;
    part[T::at(to, i % kWidth)] = part[T::at(from, i % kWidth)];
  }
}

// A row's entries move in their order, so none may land where a later one still lies.
inline void move(const Move& job) {
  with_float_format(job.format, [&](auto t) {
    for (int64_t token = 0; token < job.batch * job.tokens; ++token) {
      const int64_t from = job.sources[token], to = job.targets[token];
      if (from == to || min(from, to) < 0 || max(from, to) >= job.capacity) continue;
      for (int64_t head = 0; head < job.kv_heads; ++head)
        move_entry<decltype(t)>(job, token / job.tokens * job.kv_heads + head, from, to);
    }
  });
}

}  // namespace specjax::SPECJAX_ISA
