// The float64 products of a block of rows with a block of columns, cut to fit the caches.
#pragma once

#include "packing.h"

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
