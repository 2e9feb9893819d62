// The register tile behind every matrix kernel.
//
// The left operand is read where it lies, through tables of offsets, so a convolution's patches
// and any other strided view cost no copy. The right operand is packed into panels of
// depth x kPanel, which many strips of kStrip left rows then reuse.
#pragma once

#include "simd.h"

namespace gengap {
namespace {

constexpr int kStrip = 6;
// 12 accumulators of 16 registers, or 24 of 32.
constexpr int kVectors = GENGAP_VECTOR_BYTES == 64 ? 4 : 2;
template <class T>
constexpr Index kPanel = kVectors * kLanes<T>;

// The most products that are summed in the operands' precision before float64 takes over.
constexpr Index kDepth = 512;

// kStrip rows of the left operand. Past the last one it repeats, and those results are dropped.
template <class T>
struct Strip {
  const T* rows[kStrip];

  Strip(const T* data, const Index* row_offsets, Index count) {
    for (int r = 0; r < kStrip; ++r) rows[r] = data + row_offsets[lesser(r, count - 1)];
  }
};

template <class T>
struct alignas(64) Tile {
  T values[kStrip][kPanel<T>];
};

// left(r, k) is the left operand. Calls finish(r, v, sum) with vector v of row r of the product,
// while it is still in a register.
template <int V, class T, class Left, class Finish>
GENGAP_INLINE void multiply_vectors(const Left& left, const T* panel, Index depth,
                                    const Finish& finish) {
  Vec<T> sums[kStrip][V] = {};
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    Vec<T> right[V];
    const T* columns = panel + k * kPanel<T>;
    GENGAP_UNROLL for (int v = 0; v < V; ++v) right[v] = load(columns + v * kLanes<T>);
    GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
      const T value = left(r, k);
      GENGAP_UNROLL for (int v = 0; v < V; ++v) sums[r][v] += value * right[v];
    }
  }
  GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
    GENGAP_UNROLL for (int v = 0; v < V; ++v) finish(r, v, sums[r][v]);
  }
}

// The same, on the fewest vectors that hold `width` columns.
template <int V = kVectors, class T, class Left, class Finish>
GENGAP_INLINE void multiply_with(const Left& left, const T* panel, Index depth, Index width,
                                 const Finish& finish) {
  if constexpr (V > 1) {
    if (width <= (V - 1) * kLanes<T>) {
      return multiply_with<V - 1>(left, panel, depth, width, finish);
    }
  }
  multiply_vectors<V>(left, panel, depth, finish);
}

// Writes the product to out, whose rows are `stride` apart and have room for whole vectors.
template <class T>
__attribute__((noinline)) void multiply(T* out, Index stride, const Strip<T>& strip,
                                        const Index* steps, const T* panel, Index depth,
                                        Index width) {
  multiply_with([&](int r, Index k) { return strip.rows[r][steps[k]]; }, panel, depth, width,
                [&](int r, int v, Vec<T> sum) { store(out + r * stride + v * kLanes<T>, sum); });
}

// Memory that is needed next. Products fetch it as they go, `pace` bytes for each step of depth.
struct Ahead {
  const void* data = nullptr;
  Index pace = 0, fetched = 0;
};

template <class T>
__attribute__((noinline)) void multiply_fetching(T* out, const Strip<T>& strip, const Index* steps,
                                                 const T* panel, Index depth, Index width,
                                                 const Ahead ahead) {
  multiply_with(
      [&](int r, Index k) {
        if (r == 0) prefetch_far(ahead.data, ahead.fetched + k * ahead.pace);
        return strip.rows[r][steps[k]];
      },
      panel, depth, width,
      [&](int r, int v, Vec<T> sum) { store(out + r * kPanel<T> + v * kLanes<T>, sum); });
}

// Adds a tile to float64 sums of the same layout, or starts them with it.
template <class T>
GENGAP_INLINE void add_tile(double* sums, Index stride, bool start, const Tile<T>& tile,
                            Index width) {
  for (int r = 0; r < kStrip; ++r) {
    for (Index j = 0; j < width; j += kLanes<double>) {
      double* cells = sums + r * stride + j;
      const Doubles values = load_doubles(tile.values[r] + j);
      store(cells, start ? values : load(cells) + values);
    }
  }
}

template <class T>
inline void multiply_add(double* sums, Index stride, bool start, const Strip<T>& strip,
                         const Index* steps, const T* panel, Index depth, Index width,
                         Ahead* ahead = nullptr) {
  Tile<T> tile;
  if (ahead && ahead->pace) {
    multiply_fetching(tile.values[0], strip, steps, panel, depth, width, *ahead);
    ahead->fetched += depth * ahead->pace;
  } else {
    multiply(tile.values[0], kPanel<T>, strip, steps, panel, depth, width);
  }
  add_tile(sums, stride, start, tile, width);
}

template <class T>
inline void add_row(const Sums& out, Index row, Range columns, const T* sums) {
  double* cells = out.data + row * out.row_stride + columns.first * out.column_stride;
  for (Index j = 0; j < columns.count; ++j) cells[j * out.column_stride] += sums[j];
}

}  // namespace
}  // namespace gengap
