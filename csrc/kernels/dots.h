// Products of few long rows, each of which is one run of memory.
//
// With few rows, packing a panel costs as much as using it. So here the vectors lie along the rows,
// which are read in place, and each product's lanes are added up at the end.
#pragma once

#include "block.h"

namespace gengap {
namespace {

// With the vectors of a step, the sums fill the registers.
constexpr int kDotRows = GENGAP_VECTOR_BYTES == 64 ? 4 : 3;
constexpr int kDotColumns = GENGAP_VECTOR_BYTES == 64 ? 6 : 4;
// Each lane sums far fewer than kDepth products. A block's rows then stay in L2.
template <class T>
constexpr Index kDotDepth = 96 * kLanes<T>;

template <class T, int N>
GENGAP_INLINE T sum_of_lanes(Vec<T, N> values) {
  if constexpr (N == 2) {
    return values[0] + values[1];
  } else {
    Vec<T, N / 2> halves[2];
    __builtin_memcpy(halves, &values, sizeof values);
    return sum_of_lanes<T, N / 2>(halves[0] + halves[1]);
  }
}

// Adds the products of kDotRows rows with kDotColumns others to a tile, and fetches `next`.
template <class T>
__attribute__((noinline)) void dot_tile(double (*tile)[kDotColumns], const T* const* rows,
                                        const T* const* columns, Index depth, const T* const* next) {
  Vec<T> sums[kDotRows][kDotColumns] = {};
  const Index whole = depth - depth % kLanes<T>;
  for (Index k = 0; k < whole; k += kLanes<T>) {
    Vec<T> left[kDotRows];
    GENGAP_UNROLL for (int r = 0; r < kDotRows; ++r) left[r] = load(rows[r] + k);
    GENGAP_UNROLL for (int n = 0; n < 2; ++n) prefetch_far(next[n], (depth + k) * sizeof(T));
    GENGAP_UNROLL for (int c = 0; c < kDotColumns; ++c) {
      const Vec<T> right = load(columns[c] + k);
      GENGAP_UNROLL for (int r = 0; r < kDotRows; ++r) sums[r][c] += left[r] * right;
    }
  }
  GENGAP_UNROLL for (int r = 0; r < kDotRows; ++r) {
    GENGAP_UNROLL for (int c = 0; c < kDotColumns; ++c) {
      tile[r][c] = sum_of_lanes<T, kLanes<T>>(sums[r][c]);
    }
  }
  for (Index k = whole; k < depth; ++k) {
    for (int r = 0; r < kDotRows; ++r) {
      for (int c = 0; c < kDotColumns; ++c) tile[r][c] += rows[r][k] * columns[c][k];
    }
  }
}

// As block_products, for sides whose depth has a stride of 1.
template <class T, class FirstNeeded>
void dot_products(double* sums, Index stride, const Side<T>& rows, const Side<T>& columns,
                  const Blocks& chunks, Range which, const FirstNeeded& first_needed) {
  fill_zero(sums, rows.count * stride);
  for (Index chunk = which.first; chunk < which.end(); ++chunk) {
    const Range depth = chunks[chunk];
    // Past the last row it repeats, and those results are dropped.
    const auto row = [&](const Side<T>& side, Index i) {
      return side.data + side.offsets[lesser(i, side.count - 1)] + depth.first;
    };
    // Each tile fetches a row of each side's next chunk, so that memory works while the cores do.
    Index fetched = 0;
    for (Index i = 0; i < rows.count; i += kDotRows) {
      const T *left[kDotRows], *right[kDotColumns];
      for (int r = 0; r < kDotRows; ++r) left[r] = row(rows, i + r);
      for (Index j = first_needed(i); j < columns.count; j += kDotColumns, ++fetched) {
        for (int c = 0; c < kDotColumns; ++c) right[c] = row(columns, j + c);
        const T* next[2] = {row(rows, fetched), row(columns, greater(columns.count - 1 - fetched, 0))};
        double tile[kDotRows][kDotColumns];
        dot_tile(tile, left, right, depth.count, next);
        for (Index r = 0; r < lesser(kDotRows, rows.count - i); ++r) {
          for (Index c = 0; c < lesser(kDotColumns, columns.count - j); ++c) {
            sums[(i + r) * stride + j + c] += tile[r][c];
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace gengap
