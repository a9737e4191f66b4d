// The inner loops of every product, in the linear layers and in attention.
//
// An output is summed over its inputs in order, in a lane of its own. So its bits do not depend on
// how many rows are multiplied, on the shape of the tile or on the thread.
#pragma once

#include "formats.h"

namespace specjax::SPECJAX_ISA {

// Inputs are taken a block at a time, so that a block of a panel stays in L1 while the rows pass.
constexpr int kBlock = 256;

// How far ahead of its use a stream of weights is fetched.
constexpr int kPrefetchBytes = 1536, kScatterBytes = 16384;

// One block of one row of inputs, in the form that weights of type T are multiplied by.
template <class T>
struct alignas(64) Inputs {
  float values[kBlock];
};

template <>
struct alignas(64) Inputs<Int8> {
  int8_t values[kBlock];
  float scales[kBlock / kGroup];
  int32_t offsets[kBlock / kGroup];  // Cancel kDotOffset.
};

// sums[row, panel * kWidth + lane] += x[row] . weights[panel][:depth, lane]
template <class T>
struct Product {
  const Inputs<T>* x;
  const T* weights;
  int64_t panel_stride;
  int64_t depth;
  int64_t ahead;  // From a weight to the one that should be fetched while it is used.
  float* sums;
  int64_t row_stride;

  Product from(int64_t row, int64_t panel) const {
    Product rest = *this;
    rest.x += row;
    rest.weights += panel * panel_stride;
    rest.sums += row * row_stride + panel * kWidth;
    return rest;
  }
};

template <int Locality, class T>
SPECJAX_INLINE void prefetch(const T* weights, int count) {
  SPECJAX_UNROLL for (int byte = 0; byte < count * int(sizeof(T)); byte += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(weights) + byte, 0, Locality);
}

// Asks for later weights of a panel, while `Step` inputs from k on are in use. A tile of few panels
// keeps too few reads in flight, so it takes turns at the pages of a later block, which go to L2.
// With floats and one or two rows, the loop is short enough to run ahead by itself.
template <int Rows, int Panels, int Step, class T>
SPECJAX_INLINE void fetch(const Product<T>& job, const T* panel, uint64_t k) {
  if constexpr (kScatter && (Rows >= 5 || (Panels == 1 && (Rows >= 3 || sizeof(T) == 1)))) {
    constexpr uint64_t streams = sizeof(T) == 1 ? 2 : 4;
    const uint64_t turn = k / Step,
                   at = turn % streams * (job.depth / streams) + turn / streams * Step;
    const int64_t ahead = max<int64_t>(job.ahead, kScatterBytes / sizeof(T));
    prefetch<2>(panel + ahead + at * kWidth, Step * kWidth);
  } else {
    prefetch<3>(panel + job.ahead + k * kWidth, Step * kWidth);
  }
}

template <int Rows, int Panels, class T>
void tile(const Product<T> job) {
  Floats sums[Rows][2 * Panels];
  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) SPECJAX_UNROLL for (int v = 0; v < 2 * Panels; ++v)
      sums[r][v] = load(job.sums + r * job.row_stride + v * kLanes);

  for (int64_t k = 0; k < job.depth; ++k) {
    SPECJAX_UNROLL for (int p = 0; p < Panels; ++p) {
      const T* panel = job.weights + p * job.panel_stride;
      fetch<Rows, Panels, 1>(job, panel, k);
      Floats w[2];
      T::widen(panel + k * kWidth, w);
      SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats x = splat(job.x[r].values[k]);
        sums[r][2 * p] = fma(w[0], x, sums[r][2 * p]);
        sums[r][2 * p + 1] = fma(w[1], x, sums[r][2 * p + 1]);
      }
    }
  }

  SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) SPECJAX_UNROLL for (int v = 0; v < 2 * Panels; ++v)
      store(job.sums + r * job.row_stride + v * kLanes, sums[r][v]);
}

template <int Rows, int Panels>
void tile(const Product<Int8> job) {
  for (int group = 0; group < job.depth / kGroup; ++group) {
    Ints dots[Rows][2 * Panels];
    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r)
        SPECJAX_UNROLL for (int v = 0; v < 2 * Panels; ++v) dots[r][v] =
            splat(kDotOffset ? job.x[r].offsets[group] : 0);

    _Pragma("GCC unroll 1") for (int64_t k = group * kGroup; k < (group + 1) * kGroup; k += 4) {
      SPECJAX_UNROLL for (int p = 0; p < Panels; ++p) {
        const Int8 *panel = job.weights + p * job.panel_stride, *weights = panel + k * kWidth;
        fetch<Rows, Panels, 4>(job, panel, k);
        const Ints w[2] = {load<Ints>(weights), load<Ints>(weights + 4 * kLanes)};
        SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints x = splat(load<int32_t>(job.x[r].values + k));
          dots[r][2 * p] = dot(dots[r][2 * p], w[0], x);
          dots[r][2 * p + 1] = dot(dots[r][2 * p + 1], w[1], x);
        }
      }
    }

    SPECJAX_UNROLL for (int r = 0; r < Rows; ++r) {
      SPECJAX_UNROLL for (int v = 0; v < 2 * Panels; ++v) {
        float* sums = job.sums + r * job.row_stride + v * kLanes;
        store(sums, fma(to_floats(dots[r][v]), splat(job.x[r].scales[group]), load(sums)));
      }
    }
  }
}

// Few rows leave registers for several panels, and so for several streams from memory.
constexpr int kTilePanels = 4;

template <int Rows, int Panels, class T>
SPECJAX_INLINE void across_panels(const Product<T>& job, int64_t panels) {
  int64_t done = 0;
  for (; done + Panels <= panels; done += Panels) tile<Rows, Panels>(job.from(0, done));
  if constexpr (Panels > 1) across_panels<Rows, Panels - 1>(job.from(0, done), panels - done);
}

template <int Rows = kTileRows, class T>
SPECJAX_INLINE void few_rows(const Product<T>& job, int64_t rows, int64_t panels) {
  constexpr int fit = kTileRows / Rows;
  if (rows == Rows)
    return across_panels<Rows, (fit < kTilePanels ? fit : kTilePanels)>(job, panels);
  if constexpr (Rows > 1) few_rows<Rows - 1>(job, rows, panels);
}

template <class T>
void multiply(const Product<T>& job, int64_t rows, int64_t panels) {
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t together = tiles == 1 ? panels : 1;
  for (int64_t panel = 0; panel < panels; panel += together) {
    for (int64_t i = 0, start = 0; i < tiles; ++i) {
      const int64_t end = rows * (i + 1) / tiles;
      few_rows(job.from(start, panel), end - start, together);
      start = end;
    }
  }
}

}  // namespace specjax::SPECJAX_ISA
