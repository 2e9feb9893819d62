// Copies the operands of a product, with any strides, into the order in which the tile reads them.
#pragma once

#include "tile.h"

namespace gengap {
namespace {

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

// Trades the odd runs of Run lanes in x for the even ones in y. `Lane` grows to list every lane.
template <class T, int Run, int... Lane>
GENGAP_INLINE void trade_runs(Vec<T>& x, Vec<T>& y) {
  constexpr int kCount = kLanes<T>;
  if constexpr (sizeof...(Lane) < kCount) {
    trade_runs<T, Run, Lane..., sizeof...(Lane)>(x, y);
  } else {
    const Vec<T> even = GENGAP_SHUFFLE(x, y, (Lane & Run ? kCount + Lane - Run : Lane)...);
    y = GENGAP_SHUFFLE(x, y, (Lane & Run ? kCount + Lane : Lane + Run)...);
    x = even;
  }
}

template <class T, int Run = kLanes<T> / 2>
GENGAP_INLINE void transpose(Vec<T>* square) {
  GENGAP_UNROLL for (int row = 0; row < kLanes<T>; ++row) {
    if (!(row & Run)) trade_runs<T, Run>(square[row], square[row + Run]);
  }
  if constexpr (Run > 1) transpose<T, Run / 2>(square);
}

// One vector's columns of a panel. Past `width` the last one repeats, as in a strip.
template <class T>
void pack_vectors(T* panel, const T* data, const Index* columns, Index width, const Index* steps,
                  Index depth) {
  constexpr int kCount = kLanes<T>;
  if (width == kCount && consecutive(columns, kCount)) {
    for (Index k = 0; k < depth; ++k) {
      store(panel + k * kPanel<T>, load(data + columns[0] + steps[k]));
    }
    return;
  }
  const T* starts[kCount];
  for (int j = 0; j < kCount; ++j) starts[j] = data + columns[lesser(j, width - 1)];
  const bool unbroken = consecutive(steps, depth);
  for (Index k = 0; k < depth;) {
    const Index step = steps[k];
    if (k + kCount <= depth && (unbroken || consecutive(steps + k, kCount))) {
      Vec<T> square[kCount];
      GENGAP_UNROLL for (int j = 0; j < kCount; ++j) square[j] = load(starts[j] + step);
      transpose<T>(square);
      GENGAP_UNROLL for (int j = 0; j < kCount; ++j) store(panel + k++ * kPanel<T>, square[j]);
    } else {
      GENGAP_UNROLL for (int j = 0; j < kCount; ++j) panel[k * kPanel<T> + j] = starts[j][step];
      ++k;
    }
  }
}

// panel[k][j] = data[columns[j] + steps[k]], for the whole vectors that hold `width` columns. The
// panel that starts at column j lies at panels + j * depth.
template <class T>
void pack_panels(T* panels, const T* data, const Index* columns, Index width, const Index* steps,
                 Index depth) {
  for (Index j = 0; j < width; j += kLanes<T>) {
    T* const start = panels + (j - j % kPanel<T>) * depth + j % kPanel<T>;
    pack_vectors(start, data, columns + j, lesser(kLanes<T>, width - j), steps, depth);
  }
}

// Whole cache lines of floats, and whole strips.
constexpr Index kPackedRows = 8 * kStrip;

// Calls work(i, strip, steps) for the strip that starts at each row i of the left operand.
//
// Rows that are neighbours in memory have their depth far apart, often by a power of two, so that a
// strip would miss the cache at every step. If it `is_reused`, it is copied to `buffer` first, which
// has room for kPackedRows x depth.
template <class T, class Work>
void for_each_strip(const T* data, const Index* rows, Index count, const Index* steps, Index depth,
                    bool is_reused, T* buffer, const Work& work) {
  Index first = 0;
  if (is_reused && depth > 1 && consecutive(rows, count)) {
    Index packed_steps[kDepth], packed_rows[kStrip];
    for (Index k = 0; k < depth; ++k) packed_steps[k] = k * kStrip;
    for (int r = 0; r < kStrip; ++r) packed_rows[r] = r;
    for (; first + kPackedRows <= count; first += kPackedRows) {
      for (Index k = 0; k < depth; ++k) {
        const T* from = data + rows[first] + steps[k];
        for (Index b = 0; b < kPackedRows * Index{sizeof(T)}; b += 64) {
          prefetch_far(from, kPackedRows * sizeof(T) + b);
        }
        GENGAP_UNROLL for (Index i = 0; i < kPackedRows; i += kStrip) {
          __builtin_memcpy(buffer + i * depth + k * kStrip, from + i, kStrip * sizeof(T));
        }
      }
      for (Index i = 0; i < kPackedRows; i += kStrip) {
        work(first + i, Strip<T>(buffer + i * depth, packed_rows, kStrip), packed_steps);
      }
    }
  }
  for (Index i = first; i < count; i += kStrip) work(i, Strip<T>(data, rows + i, count - i), steps);
}

}  // namespace
}  // namespace gengap
