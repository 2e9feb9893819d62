// out += left · rightᵀ
#include "tile.h"

namespace gengap {
namespace {

constexpr Index kRowBlock = 64 * kStrip;
// With fewer blocks of output than this for each thread, the reduction axis is split too.
constexpr Index kItemsPerThread = 8;

template <class T>
class DenseGramKernel {
 public:
  DenseGramKernel(const DenseGram& job, int threads)
      : job_(job),
        threads_(threads),
        rows_(job.left.rows.length, kRowBlock, kStrip),
        columns_(job.right.rows.length, kColumnBlock, kPanel<T>),
        chunks_(job.left.columns.length, kDepth, 16),
        splits_(chunks_.count, divide_up(chunks_.count, wanted_splits())),
        block_count_(rows_.count * columns_.count),
        panels_(threads, columns_.size * chunks_.size),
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
  // Its panels take 256 KiB, to stay in L2.
  static constexpr Index kColumnBlock = 512 / sizeof(T);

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
    const T* left = static_cast<const T*>(job_.left.data);
    const T* right = static_cast<const T*>(job_.right.data);
    Index row_offsets[kRowBlock], column_offsets[kColumnBlock];
    Index left_steps[kDepth], right_steps[kDepth];
    job_.left.rows.offsets(rows.first, rows.count, row_offsets);
    job_.right.rows.offsets(columns.first, columns.count, column_offsets);
    fill_zero(sums, round_up(rows.count, kStrip) * columns_.size);

    for (Index chunk = chunks.first; chunk < chunks.end(); ++chunk) {
      const Range depth = chunks_[chunk];
      job_.left.columns.offsets(depth.first, depth.count, left_steps);
      job_.right.columns.offsets(depth.first, depth.count, right_steps);
      pack_panels(panels, right, column_offsets, columns.count, right_steps, depth.count);
      for (Index i = 0; i < rows.count; i += kStrip) {
        const Strip<T> strip(left, row_offsets + i, rows.count - i);
        for (Index j = 0; j < columns.count; j += kPanel<T>) {
          const Index width = lesser(kPanel<T>, columns.count - j);
          if (job_.upper && columns.first + j + width <= rows.first + i) continue;
          multiply_add(sums + i * columns_.size + j, columns_.size, strip, left_steps,
                       panels + j * depth.count, depth.count, width);
        }
      }
    }
  }

  void write(Index block, const double* sums) const {
    add_block(job_.out, rows_of(block), columns_of(block), sums, columns_.size);
  }

  const DenseGram& job_;
  const int threads_;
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
