// A linear layer, from one row to a whole prompt.
#pragma once

#include "coded.h"
#include "prologue.h"
#include "rounding.h"
#include "threads.h"

namespace specjax::SPECJAX_ISA {

// Rows taken at once: one block of each fits in L2.
constexpr int kSlabRows = 192;

// Up to this many rows, all their inputs stay in the caches while a panel is read from end to end.
constexpr int kManyRows = 24;

// Some of the live rows, with their inputs as [block, row].
template <class T>
struct Slab {
  const int64_t* rows;
  int64_t count;
  Inputs<T>* inputs;
};

template <class T>
void read_row(const Linear& job, const Slab<T>& slab, int64_t i) {
  const int64_t depth = depth_of(job.weight);
  auto* row = static_cast<float*>(scratch(Use::kRow, round_up(depth, kGroup) * sizeof(float)));
  apply_prologue(job, slab.rows[i], row);
  for (int64_t k = 0; k < depth; k += kBlock)
    fill(slab.inputs[k / kBlock * slab.count + i], row + k, min<int64_t>(kBlock, depth - k));
}

inline void write_row(const Linear& job, int64_t row, const float* sums, int64_t start,
                      int64_t end) {
  const int64_t offset = row * job.weight.outputs;
  for (int64_t i = start; i < end; i += kLanes) {
    Floats value = load(sums + i - start);
    if (job.weight.scales) value *= load_some(job.weight.scales + i, end - i);
    if (job.bias) value += load_some(job.bias + i, end - i);
    value *= job.gain;
    if (job.residual && !job.after) value += load_some(job.residual + offset + i, end - i);
    store_some(job.out + offset + i, value, end - i);
  }
}

// A norm needs the whole row, so it and the residual wait for all the panels.
inline void finish_row(const Linear& job, int64_t row) {
  const int64_t size = job.weight.outputs;
  float* out = job.out + row * size;
  rms_norm(out, size, job.after, job.after_epsilon, out);
  for (int64_t i = 0; job.residual && i < size; ++i) out[i] += job.residual[row * size + i];
}

// Few rows run down their panels side by side. Many take one block of each panel in turn.
inline bool are_many(int64_t rows) { return rows > kManyRows; }

// From a block to the weights that are fetched while it is used. The first of several tiles reads
// the whole block while it fetches only its share, so they start that much further on.
template <class T>
int64_t fetch_distance(int64_t rows, int64_t panel_stride) {
  const int64_t tiles = ceil_div(rows, kRows<T>), lead = extent<T>(kBlock) * (tiles - 1) / tiles;
  return are_many(rows) ? panel_stride : kPrefetchBytes / sizeof(T) + lead;
}

template <class T>
void multiply_panels(const Linear& job, const Slab<T>& slab, int64_t start, int64_t end) {
  const int64_t depth = depth_of(job.weight), stride = extent<T>(depth);
  const int64_t columns = (end - start) * kWidth, bytes = slab.count * columns * sizeof(float);
  auto* sums = static_cast<float*>(__builtin_memset(scratch(Use::kTask, bytes), 0, bytes));
  const T* panels = panel_of<T>(job.weight, start);

  if (job.weight.scales) __builtin_prefetch(job.weight.scales + end * kWidth);  // The next task's.
  const int64_t ahead = fetch_distance<T>(slab.count, stride);
  for (int64_t k = 0; k < depth; k += kBlock) {
    const Inputs<T>* x = slab.inputs + k / kBlock * slab.count;
    const int64_t size = min<int64_t>(kBlock, depth - k);
    if (!is_coded(job.weight.format)) {
      multiply<T>({x, panels + extent<T>(k), stride, size, ahead, sums, columns}, slab.count,
                  end - start);
      continue;
    }
    auto* wide = static_cast<float*>(scratch(Use::kRow, kBlock * kWidth * sizeof(float)));
    for (int64_t panel = start; panel < end; ++panel) {
      widen(job.weight, panel, k, size, wide);
      float* own = sums + (panel - start) * kWidth;
      multiply<T>({x, reinterpret_cast<const T*>(wide), 0, size, 0, own, columns}, slab.count, 1);
    }
  }
  for (int64_t i = 0; i < slab.count; ++i)
    write_row(job, slab.rows[i], sums + i * columns, start * kWidth,
              min(end * kWidth, job.weight.outputs));
}

template <class T>
void multiply_slab(const Linear& job, const int64_t* rows, int64_t count) {
  const int64_t blocks = ceil_div(depth_of(job.weight), kBlock) * count;
  const Slab<T> slab = {rows, count,
                        static_cast<Inputs<T>*>(scratch(Use::kJob, blocks * sizeof(Inputs<T>)))};
  if (count <= 2) {
    for (int64_t i = 0; i < count; ++i) read_row(job, slab, i);
  } else {
    parallel_for(count, [&](int64_t i) { read_row(job, slab, i); });
  }

  const int64_t panels = ceil_div(job.weight.outputs, kWidth);
  const int64_t streams = prefers_one_stream() ? 1 : kTilePanels;
  const int64_t together =
      are_many(count) ? 8 : max<int64_t>(1, min<int64_t>(streams, kRows<T> / count));
  const int64_t tasks = min(panels, round_up(ceil_div(panels, together), thread_count()));
  parallel_for(tasks, [&](int64_t i) {
    multiply_panels(job, slab, panels * i / tasks, panels * (i + 1) / tasks);
  });
  if (job.after) parallel_for(count, [&](int64_t i) { finish_row(job, rows[i]); });
}

inline void linear(const Linear& job) {
  int64_t rows[kSlabRows], count = 0;
  for (int64_t row = 0; row < job.rows; ++row) {
    if (job.live[row]) {
      rows[count++] = row;
    } else {
      __builtin_memset(job.out + row * job.weight.outputs, 0, job.weight.outputs * sizeof(float));
    }
    if (count == kSlabRows || (count > 0 && row + 1 == job.rows)) {
      const Format format = is_coded(job.weight.format) ? Format::kFloat32 : job.weight.format;
      with_format(format, [&](auto t) { multiply_slab<decltype(t)>(job, rows, count); });
      count = 0;
    }
  }
}

}  // namespace specjax::SPECJAX_ISA
