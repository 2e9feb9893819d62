// out += left · rightᵀ
#include "dots.h"

namespace gengap {
namespace {

// With fewer blocks of output than this for each thread, the reduction axis is split too.
constexpr Index kItemsPerThread = 8;
// Up to this many rows on one side, packing does not pay.
constexpr Index kFewRows = 64;

bool suits_dots(const DenseGram& job) {
  const auto is_run = [](const Axes& axes) { return axes.rank == 1 && axes.stride[0] == 1; };
  return is_run(job.left.columns) && is_run(job.right.columns) &&
         job.left.columns.length >= kDepth &&
         lesser(job.left.rows.length, job.right.rows.length) <= kFewRows;
}

template <class T>
class DenseGramKernel {
 public:
  DenseGramKernel(const DenseGram& job, int threads)
      : job_(job),
        threads_(threads),
        by_dots_(suits_dots(job)),
        rows_(job.left.rows.length, kRowBlock, kStrip),
        columns_(job.right.rows.length, kColumnBlock<T>, kPanel<T>),
        chunks_(job.left.columns.length, by_dots_ ? kDotDepth<T> : kDepth, 16),
        splits_(chunks_.count, divide_up(chunks_.count, wanted_splits())),
        block_count_(rows_.count * columns_.count),
        panels_(threads, by_dots_ ? 0 : (columns_.size + kPackedRows) * chunks_.size),
        sums_(splits_.count > 1 ? block_count_ * splits_.count : threads,
              rows_.size * columns_.size) {}

  void run() const {
    parallel_for(block_count_ * splits_.count, threads_, [&](Index item, int thread) {
      const Index block = item / splits_.count;
      double* sums = sums_[splits_.count > 1 ? item : thread];
      if (skipped(block)) return;
      compute(block, splits_[item % splits_.count], sums, panels_[thread]);
      if (splits_.count == 1) write(block, sums);
    });
    if (splits_.count == 1) return;
    parallel_for(block_count_, threads_, [&](Index block, int) {
      if (skipped(block)) return;
      for (Index split = 0; split < splits_.count; ++split) {
        write(block, sums_[block * splits_.count + split]);
      }
    });
  }

 private:
  Index wanted_splits() const {
    return threads_ == 1 ? 1 : divide_up(kItemsPerThread * threads_, rows_.count * columns_.count);
  }

  // The last columns come first: under `upper` they are the most work.
  Range columns_of(Index block) const { return columns_[columns_.count - 1 - block / rows_.count]; }

  Range rows_of(Index block) const {
    Range rows = rows_[block % rows_.count];
    if (job_.upper) rows.count = lesser(rows.count, columns_of(block).end() - rows.first);
    return rows;
  }

  bool skipped(Index block) const { return rows_of(block).count <= 0; }

  void compute(Index block, Range chunks, double* sums, T* panels) const {
    const Range rows = rows_of(block), columns = columns_of(block);
    Index row_offsets[kRowBlock], column_offsets[kColumnBlock<T>];
    const Side<T> left = side(job_.left, rows, row_offsets);
    const Side<T> right = side(job_.right, columns, column_offsets);
    const auto needed = [&](Index i) { return first_needed(rows.first + i, columns); };
    if (by_dots_) return dot_products(sums, columns_.size, left, right, chunks_, chunks, needed);
    block_products(sums, columns_.size, left, right, chunks_, chunks, panels, needed);
  }

  static Side<T> side(const Matrix& matrix, Range rows, Index* offsets) {
    matrix.rows.offsets(rows.first, rows.count, offsets);
    return {static_cast<const T*>(matrix.data), offsets, rows.count, matrix.columns};
  }

  Index first_needed(Index row, Range columns) const {
    return job_.upper ? greater(row - columns.first, 0) : 0;
  }

  void write(Index block, const double* sums) const {
    const Range rows = rows_of(block), columns = columns_of(block);
    for (Index i = 0; i < rows.count; ++i) {
      const Index j = first_needed(rows.first + i, columns);
      add_row(job_.out, rows.first + i, {columns.first + j, columns.count - j},
              sums + i * columns_.size + j);
    }
  }

  const DenseGram& job_;
  const int threads_;
  const bool by_dots_;
  const Blocks rows_, columns_, chunks_, splits_;
  const Index block_count_;
  const Arrays<T> panels_;
  const Arrays<double> sums_;
};

}  // namespace

namespace GENGAP_ISA {

void dense_gram(const DenseGram& job, int threads) {
  if (!job.left.rows.length || !job.right.rows.length || !job.left.columns.length) return;
  if (job.dtype == Dtype::f32) return DenseGramKernel<float>(job, threads).run();
  DenseGramKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
