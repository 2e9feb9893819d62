// The float64 products of a block of rows with a block of columns, cut to fit the caches.
#pragma once

#include "halves.h"

namespace gengap {
namespace {

constexpr Index kRowBlock = 64 * kStrip;
// A block's panels take 256 KiB, to stay in L2.
template <class T>
constexpr Index kColumnBlock = 512 / sizeof(T);

// The rows or the columns of a block. Each is a vector whose elements lie along `depth`.
template <class T>
struct Side {
  const T* data;
  const Index* offsets;
  Index count;
  const Axes& depth;
};

#ifdef GENGAP_HALVES
// One chunk of `block_products`, if both sides are runs of bfloat16 values. False if they are not.
template <class FirstNeeded>
bool add_as_halves(double* sums, Index stride, bool start, const Side<float>& rows,
                   const Side<float>& columns, const Index* row_steps, const Index* column_steps,
                   Index depth, float* panels, const FirstNeeded& first_needed) {
  const float *left = rows.data + row_steps[0], *right = columns.data + column_steps[0];
  if (!multiplies_halves() || depth % (2 * kWords) || columns.count < kPanel<float> ||
      !consecutive(row_steps, depth) || !consecutive(column_steps, depth) ||
      !are_halves(right, columns.offsets, columns.count, depth) ||
      !are_halves(left, rows.offsets, rows.count, depth)) {
    return false;
  }
  // Pairs take half the room. The other half holds some of their rows, before those are packed.
  const Index pairs = depth / 2, width = round_up(columns.count, kPanel<float>);
  float* const buffer = panels + width * pairs;
  Index offsets[kPanel<float>], steps[kDepth / 2];
  for (Index j = 0; j < kPanel<float>; ++j) offsets[j] = j * pairs;
  for (Index k = 0; k < pairs; ++k) steps[k] = k;
  for (Index j = 0; j < width; j += kPanel<float>) {
    pair_rows(buffer, right, columns.offsets + j, columns.count - j, kPanel<float>, depth);
    pack_panels(panels + j * pairs, buffer, offsets, kPanel<float>, steps, pairs);
  }
  for (Index i = 0; i < rows.count; i += kStrip) {
    pair_rows(buffer, left, rows.offsets + i, rows.count - i, kStrip, depth);
    for (Index j = first_needed(i) / kPanel<float> * kPanel<float>; j < width; j += kPanel<float>) {
      multiply_add_pairs(sums + i * stride + j, stride, start, buffer, panels + j * pairs, pairs,
                         lesser(kPanel<float>, columns.count - j));
    }
  }
  return true;
}
#endif

// Sets sums[i][j], over the chunks of depth in `which`, for the columns j from first_needed(i).
// That must not fall as i grows. `sums` has room for whole strips and vectors, and `panels` for
// those of the columns and for kPackedRows more.
template <class T, class FirstNeeded>
void block_products(double* sums, Index stride, const Side<T>& rows, const Side<T>& columns,
                    const Blocks& chunks, Range which, T* panels, const FirstNeeded& first_needed,
                    Ahead ahead = {}) {
  Index row_steps[kDepth], column_steps[kDepth];
  if (!which.count) fill_zero(sums, rows.count * stride);
  for (Index chunk = which.first; chunk < which.end(); ++chunk) {
    const Range depth = chunks[chunk];
    rows.depth.offsets(depth.first, depth.count, row_steps);
    columns.depth.offsets(depth.first, depth.count, column_steps);
#ifdef GENGAP_HALVES
    if constexpr (sizeof(T) == sizeof(float)) {
      if (add_as_halves(sums, stride, chunk == which.first, rows, columns, row_steps, column_steps,
                        depth.count, panels, first_needed)) {
        continue;
      }
    }
#endif
    pack_panels(panels, columns.data, columns.offsets, columns.count, column_steps, depth.count);
    const auto add_strip = [&](Index i, const Strip<T>& strip, const Index* steps) {
      for (Index j = first_needed(i) / kLanes<T> * kLanes<T>; j < columns.count;) {
        const Index panel = j - j % kPanel<T>, end = lesser(panel + kPanel<T>, columns.count);
        multiply_add(sums + i * stride + j, stride, chunk == which.first, strip, steps,
                     panels + panel * depth.count + j - panel, depth.count, end - j, &ahead);
        j = end;
      }
    };
    for_each_strip(rows.data, rows.offsets, rows.count, row_steps, depth.count,
                   columns.count > kPanel<T>,
                   panels + round_up(columns.count, kPanel<T>) * depth.count, add_strip);
  }
}

}  // namespace
}  // namespace gengap
