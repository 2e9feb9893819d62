// out[i, z] += the sum over k and l of s_ik s_zk · weights_kl · a_il a_zl.
//
// For each k this is one matrix product, of the left a with the right a times row k of the
// weights. That row is multiplied in while packing, and s_ik s_zk as the tile leaves its registers.
#include "packing.h"

namespace gengap {
namespace {

// The packed left operand stays in L2, and the weighted panel in L1.
constexpr Index kRowBlock = 24 * kStrip;
constexpr Index kChunkBytes = 2048;
// How many values of k are summed in the operands' precision before float64 takes over.
constexpr Index kRun = 32;

template <class T>
class PairScoresKernel {
 public:
  PairScoresKernel(const PairScores& job, int threads)
      : job_(job),
        threads_(threads),
        rows_(job.left_a.rows.length, kRowBlock, kStrip),
        columns_(job.right_a.rows.length, kPanel<T>, kPanel<T>),
        chunks_(job.weights.columns.length, kChunk),
        runs_(job.weights.rows.length, kRun),
        left_a_(threads, rows_.size * chunks_.size),
        left_s_(threads, rows_.size * kRun),
        right_a_(threads, kPanel<T> * chunks_.size),
        right_s_(threads, kPanel<T> * kRun),
        weighted_(threads, kPanel<T> * chunks_.size),
        run_sums_(threads, rows_.size * kPanel<T>),
        sums_(threads, rows_.size * kPanel<T>) {
    for (Index k = 0; k < kChunk; ++k) strip_steps_[k] = k * kStrip;
    for (Index r = 0; r < kStrip; ++r) strip_rows_[r] = r;
  }

  void run() const {
    parallel_for(rows_.count * columns_.count, threads_, [&](Index item, int thread) {
      compute(rows_[item / columns_.count], columns_[item % columns_.count], thread);
    });
  }

 private:
  static constexpr Index kChunk = kChunkBytes / sizeof(T);

  // Strip by strip, with the kStrip values of one column side by side.
  static void pack_left(T* to, const Matrix& from, Range rows, Range depth) {
    Index offsets[kRowBlock], steps[kChunk];
    from.rows.offsets(rows.first, rows.count, offsets);
    from.columns.offsets(depth.first, depth.count, steps);
    for (Index i = 0; i < rows.count; i += kStrip) {
      const Strip<T> strip(static_cast<const T*>(from.data), offsets + i, rows.count - i);
      for (Index k = 0; k < depth.count; ++k) {
        GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) to[r] = strip.rows[r][steps[k]];
        to += kStrip;
      }
    }
  }

  static void pack_right(T* to, const Matrix& from, Range columns, Range depth) {
    Index offsets[kPanel<T>], steps[kChunk];
    from.rows.offsets(columns.first, columns.count, offsets);
    from.columns.offsets(depth.first, depth.count, steps);
    // Weighing reads whole panels.
    if (columns.count < kPanel<T>) fill_zero(to, depth.count * kPanel<T>);
    pack_panels(to, static_cast<const T*>(from.data), offsets, columns.count, steps, depth.count);
  }

  static void weigh(T* __restrict to, const T* __restrict panel, const T* weights,
                    const Index* steps, Index depth) {
    for (Index l = 0; l < depth; ++l) {
      const T weight = weights[steps[l]];
      GENGAP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index at = l * kPanel<T> + v * kLanes<T>;
        store(to + at, weight * load(panel + at));
      }
    }
  }

  __attribute__((noinline)) void add_tile(T* sums, const T* a_strip, const T* panel, Index depth,
                                          Index width, const T* left_s, const T* right_s) const {
    multiply_with(Strip<T>(a_strip, strip_rows_, kStrip), strip_steps_, panel, depth, width,
                  [&](int r, int v, Vec<T> product) {
                    T* cell = sums + r * kPanel<T> + v * kLanes<T>;
                    store(cell, load(cell) + product * left_s[r] * load(right_s + v * kLanes<T>));
                  });
  }

  void compute(Range rows, Range columns, int thread) const {
    T *left_a = left_a_[thread], *left_s = left_s_[thread];
    T *right_a = right_a_[thread], *right_s = right_s_[thread];
    T *weighted = weighted_[thread], *run_sums = run_sums_[thread];
    double* sums = sums_[thread];
    const Index cells = rows_.size * kPanel<T>;
    const T* weights = static_cast<const T*>(job_.weights.data);
    Index weight_steps[kChunk];

    fill_zero(sums, cells);
    for (Index chunk = 0; chunk < chunks_.count; ++chunk) {
      const Range depth = chunks_[chunk];
      pack_left(left_a, job_.left_a, rows, depth);
      pack_right(right_a, job_.right_a, columns, depth);
      job_.weights.columns.offsets(depth.first, depth.count, weight_steps);
      for (Index index = 0; index < runs_.count; ++index) {
        const Range run = runs_[index];
        pack_left(left_s, job_.left_s, rows, run);
        pack_right(right_s, job_.right_s, columns, run);
        fill_zero(run_sums, cells);
        for (Index k = 0; k < run.count; ++k) {
          weigh(weighted, right_a, weights + job_.weights.rows.offset(run.first + k), weight_steps,
                depth.count);
          for (Index i = 0; i < rows.count; i += kStrip) {
            add_tile(run_sums + i * kPanel<T>, left_a + i * depth.count, weighted, depth.count,
                     columns.count, left_s + i * run.count + k * kStrip, right_s + k * kPanel<T>);
          }
        }
        add_widened(sums, run_sums, cells);
      }
    }
    for (Index i = 0; i < rows.count; ++i) {
      add_row(job_.out, rows.first + i, columns, sums + i * kPanel<T>);
    }
  }

  const PairScores& job_;
  const int threads_;
  const Blocks rows_, columns_, chunks_, runs_;
  const Arrays<T> left_a_, left_s_, right_a_, right_s_, weighted_, run_sums_;
  const Arrays<double> sums_;
  Index strip_steps_[kChunk], strip_rows_[kStrip];
};

}  // namespace

namespace GENGAP_ISA {

void pair_scores(const PairScores& job, int threads) {
  if (job.dtype == Dtype::f32) return PairScoresKernel<float>(job, threads).run();
  PairScoresKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
