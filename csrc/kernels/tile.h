// The register tile behind every matrix kernel, and the packing of its right operand.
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

// Calls finish(r, v, sum) with vector v of row r of the product, while it is still in a register.
template <int V, class T, class Finish>
GENGAP_INLINE void multiply_vectors(const Strip<T>& strip, const Index* steps, const T* panel,
                                    Index depth, const Finish& finish) {
  Vec<T> sums[kStrip][V] = {};
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    const Index step = steps[k];
    Vec<T> right[V];
    const T* columns = panel + k * kPanel<T>;
    GENGAP_UNROLL for (int v = 0; v < V; ++v) right[v] = load(columns + v * kLanes<T>);
    GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
      const T left = strip.rows[r][step];
      GENGAP_UNROLL for (int v = 0; v < V; ++v) sums[r][v] += left * right[v];
    }
  }
  GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
    GENGAP_UNROLL for (int v = 0; v < V; ++v) finish(r, v, sums[r][v]);
  }
}

// The same, on the fewest vectors that hold `width` columns.
template <int V = kVectors, class T, class Finish>
GENGAP_INLINE void multiply_with(const Strip<T>& strip, const Index* steps, const T* panel,
                                 Index depth, Index width, const Finish& finish) {
  if constexpr (V > 1) {
    if (width <= (V - 1) * kLanes<T>) {
      return multiply_with<V - 1>(strip, steps, panel, depth, width, finish);
    }
  }
  multiply_vectors<V>(strip, steps, panel, depth, finish);
}

// Writes the product to out, whose rows are `stride` apart and have room for whole vectors.
template <class T>
__attribute__((noinline)) void multiply(T* out, Index stride, const Strip<T>& strip,
                                        const Index* steps, const T* panel, Index depth,
                                        Index width) {
  multiply_with(strip, steps, panel, depth, width,
                [&](int r, int v, Vec<T> sum) { store(out + r * stride + v * kLanes<T>, sum); });
}

// Adds the product to float64 sums of the same layout.
template <class T>
inline void multiply_add(double* sums, Index stride, const Strip<T>& strip, const Index* steps,
                         const T* panel, Index depth, Index width) {
  Tile<T> tile;
  multiply(tile.values[0], kPanel<T>, strip, steps, panel, depth, width);
  for (int r = 0; r < kStrip; ++r) add_widened(sums + r * stride, tile.values[r], width);
}

// Adds sums, whose rows are `stride` apart, to a block of the output.
inline void add_block(const Sums& out, Range rows, Range columns, const double* sums,
                      Index stride) {
  for (Index i = 0; i < rows.count; ++i) {
    double* row = out.data + (rows.first + i) * out.row_stride + columns.first * out.column_stride;
    for (Index j = 0; j < columns.count; ++j) row[j * out.column_stride] += sums[i * stride + j];
  }
}

inline bool consecutive(const Index* offsets, Index count) {
  for (Index k = 1; k < count; ++k) {
    if (offsets[k] != offsets[0] + k) return false;
  }
  return true;
}

#if defined(__clang__)
#define GENGAP_SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define GENGAP_SHUFFLE(x, y, ...) __builtin_shuffle(x, y, decltype(x < y){__VA_ARGS__})
#endif

// Four values from each of four columns become four rows of a panel.
template <class T>
GENGAP_INLINE void transpose_quad(T* to, const T* from, const Index* columns) {
  const Vec<T, 4> a = load<T, 4>(from + columns[0]), b = load<T, 4>(from + columns[1]);
  const Vec<T, 4> c = load<T, 4>(from + columns[2]), d = load<T, 4>(from + columns[3]);
  const Vec<T, 4> ab_low = GENGAP_SHUFFLE(a, b, 0, 4, 1, 5),
                  ab_high = GENGAP_SHUFFLE(a, b, 2, 6, 3, 7);
  const Vec<T, 4> cd_low = GENGAP_SHUFFLE(c, d, 0, 4, 1, 5),
                  cd_high = GENGAP_SHUFFLE(c, d, 2, 6, 3, 7);
  store(to, GENGAP_SHUFFLE(ab_low, cd_low, 0, 1, 4, 5));
  store(to + kPanel<T>, GENGAP_SHUFFLE(ab_low, cd_low, 2, 3, 6, 7));
  store(to + 2 * kPanel<T>, GENGAP_SHUFFLE(ab_high, cd_high, 0, 1, 4, 5));
  store(to + 3 * kPanel<T>, GENGAP_SHUFFLE(ab_high, cd_high, 2, 3, 6, 7));
}

// panel[k][j] = data[columns[j] + steps[k]], and zero past `width`.
template <class T>
void pack_panel(T* panel, const T* data, const Index* columns, Index width, const Index* steps,
                Index depth) {
  if (width < kPanel<T>) {
    fill_zero(panel, depth * kPanel<T>);
  } else if (consecutive(columns, width)) {
    for (Index k = 0; k < depth; ++k) {
      __builtin_memcpy(panel + k * kPanel<T>, data + columns[0] + steps[k], kPanel<T> * sizeof(T));
    }
    return;
  }
  for (Index k = 0; k < depth;) {
    const bool quad = k + 4 <= depth && consecutive(steps + k, 4);
    Index done = 0;
    for (; quad && done + 4 <= width; done += 4) {
      transpose_quad(panel + k * kPanel<T> + done, data + steps[k], columns + done);
    }
    for (const Index end = k + (quad ? 4 : 1); k < end; ++k) {
      for (Index j = done; j < width; ++j) panel[k * kPanel<T> + j] = data[columns[j] + steps[k]];
    }
  }
}

// Packs `width` columns. The panel that starts at column j lies at panels + j * depth.
template <class T>
void pack_panels(T* panels, const T* data, const Index* columns, Index width, const Index* steps,
                 Index depth) {
  for (Index j = 0; j < width; j += kPanel<T>) {
    pack_panel(panels + j * depth, data, columns + j, lesser(kPanel<T>, width - j), steps, depth);
  }
}

}  // namespace
}  // namespace gengap
