// out[i, j] += the sum, over positions t of i and u of j, of (a_it · a_ju + bias) (s_it · s_ju).
//
// A row or a column below is one position of one example. A work item owns whole examples on both
// sides, so each cell of the output has one writer and a fixed order of summation.
#include "block.h"

namespace gengap {
namespace {

// Rows are cut finer until each thread has this many items, but not below kFewestRows.
constexpr Index kItemsPerThread = 4;
constexpr Index kFewestRows = 16 * kStrip;

template <class T>
class FactoredGramKernel {
 public:
  FactoredGramKernel(const FactoredGram& job, int threads)
      : job_(job),
        threads_(threads),
        left_positions_(job.left_a.positions.length),
        right_positions_(job.right_a.positions.length),
        right_(job.right_a.examples.length, greater(kColumns / right_positions_, 1),
               right_positions_ == 1 ? kPanel<T> : 1),
        left_(job.left_a.examples.length, greater(wanted_rows() / left_positions_, 1)),
        panels_(threads, (kColumns + kPackedRows) * kDepth),
        products_(2 * threads,
                  round_up(lesser(left_.size * left_positions_, kRowBlock), kStrip) * kColumns) {}

  void run() const {
    parallel_for(left_.count * right_.count, threads_, [&](Index item, int thread) {
      // The last columns come first: under `upper` they are the most work.
      const Range right = right_[right_.count - 1 - item / left_.count];
      const Range left = left_[item % left_.count];
      const Index needed = job_.upper ? lesser(left.end(), right.end()) : left.end();
      const Index row_end = needed * left_positions_, column_end = right.end() * right_positions_;
      for (Index j = right.first * right_positions_; j < column_end; j += kColumns) {
        for (Index i = left.first * left_positions_; i < row_end; i += kRowBlock) {
          compute({i, lesser(kRowBlock, row_end - i)}, {j, lesser(kColumns, column_end - j)},
                  thread);
        }
      }
    });
  }

 private:
  static constexpr Index kColumns = kColumnBlock<T>;

  Index wanted_rows() const {
    const Index blocks = divide_up(kItemsPerThread * threads_, greater(right_.count, 1));
    const Index rows = divide_up(job_.left_a.examples.length * left_positions_, blocks);
    return lesser(greater(rows, kFewestRows), kRowBlock);
  }

  static Side<T> side(const Factor& factor, Range rows, Index* offsets) {
    const Index positions = factor.positions.length;
    if (positions == 1) factor.examples.offsets(rows.first, rows.count, offsets);
    for (Index done = 0; positions > 1 && done < rows.count;) {
      const Index row = rows.first + done;
      const Index run = lesser(rows.count - done, positions - row % positions);
      const Index start = factor.examples.offset(row / positions);
      factor.positions.offsets(row % positions, run, offsets + done);
      for (const Index end = done + run; done < end; ++done) offsets[done] += start;
    }
    return {static_cast<const T*>(factor.data), offsets, rows.count, factor.features};
  }

  Index first_needed(Index row, Range columns) const {
    return job_.upper ? greater(row / left_positions_ * right_positions_ - columns.first, 0) : 0;
  }

  void multiply_factors(double* products, const Factor& left, const Factor& right, Range rows,
                        Range columns, int thread) const {
    Index row_offsets[kRowBlock], column_offsets[kColumns];
    const Blocks chunks(left.features.length, kDepth, 32);
    block_products(products, kColumns, side(left, rows, row_offsets),
                   side(right, columns, column_offsets), chunks, {0, chunks.count}, panels_[thread],
                   [&](Index i) { return first_needed(rows.first + i, columns); });
  }

  void compute(Range rows, Range columns, int thread) const {
    double *a = products_[2 * thread], *s = products_[2 * thread + 1];
    multiply_factors(a, job_.left_a, job_.right_a, rows, columns, thread);
    multiply_factors(s, job_.left_s, job_.right_s, rows, columns, thread);
    const double bias = job_.bias;
    for (Index row = rows.first; row < rows.end();) {
      const Index example = row / left_positions_, first = first_needed(row, columns);
      double sums[kColumns];
      fill_zero(sums + first, columns.count - first);
      const Index end = lesser((example + 1) * left_positions_, rows.end());
      for (; row < end; ++row, a += kColumns, s += kColumns) {
        for (Index j = first; j < columns.count; ++j) sums[j] += (a[j] + bias) * s[j];
      }
      write(example, {columns.first + first, columns.count - first}, sums + first);
    }
  }

  void write(Index example, Range columns, const double* sums) const {
    if (right_positions_ == 1) return add_row(job_.out, example, columns, sums);
    for (Index column = columns.first; column < columns.end();) {
      const Index other = column / right_positions_;
      const Index end = lesser((other + 1) * right_positions_, columns.end());
      double total = 0;
      for (; column < end; ++column) total += *sums++;
      add_row(job_.out, example, {other, 1}, &total);
    }
  }

  const FactoredGram& job_;
  const int threads_;
  const Index left_positions_, right_positions_;
  const Blocks right_, left_;  // of examples
  const Arrays<T> panels_;
  const Arrays<double> products_;
};

}  // namespace

namespace GENGAP_ISA {

void factored_gram(const FactoredGram& job, int threads) {
  if (!job.left_a.positions.length || !job.right_a.positions.length) return;
  if (job.dtype == Dtype::f32) return FactoredGramKernel<float>(job, threads).run();
  FactoredGramKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
