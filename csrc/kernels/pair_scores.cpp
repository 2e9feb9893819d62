// out[i, z] += the sum over k and l of s_ik s_zk · weights_kl · a_il a_zl.
//
// For each k this is one matrix product, of the left a times row k of the weights with the right a.
// Only a strip of the left a is weighed at a time, so the packed right a stays in L1 for every k.
// s_ik s_zk is multiplied in as the tile leaves its registers.
#include "packing.h"

namespace gengap {
namespace {

constexpr Index kRowBlock = 24 * kStrip;
constexpr Index kColumnBytes = 256;
constexpr Index kChunk = 96;
// How many values of k are summed in the operands' precision before float64 takes over.
constexpr Index kRun = 32;

template <class T>
class PairScoresKernel {
 public:
  PairScoresKernel(const PairScores& job, int threads)
      : job_(job),
        threads_(threads),
        rows_(job.left_a.rows.length, kRowBlock, kStrip),
        columns_(job.right_a.rows.length, kColumns, kPanel<T>),
        chunks_(job.weights.columns.length, kChunk),
        runs_(job.weights.rows.length, kRun),
        packed_(threads, 1) {}

  void run() const {
    parallel_for(rows_.count * columns_.count, threads_, [&](Index item, int thread) {
      compute(rows_[item / columns_.count], columns_[item % columns_.count], *packed_[thread]);
    });
  }

 private:
  static constexpr Index kColumns = kColumnBytes / sizeof(T);

  struct Packed {
    T right_a[kColumns * kChunk], right_s[kColumns * kRun];  // as panels
    T left_a[kRowBlock][kChunk], left_s[kRowBlock][kRun], weights[kRun][kChunk];
    double sums[kRowBlock][kColumns];
  };

  // What lies past the last row of a strip, or past the last column, is zero.
  template <Index Height, Index Width>
  static void pack_rows(T (&to)[Height][Width], const Matrix& from, Range rows, Range columns) {
    Index offsets[Height], steps[Width];
    from.rows.offsets(rows.first, rows.count, offsets);
    from.columns.offsets(columns.first, columns.count, steps);
    fill_zero(to[0], lesser(round_up(rows.count, kStrip), Height) * Width);
    for (Index i = 0; i < rows.count; ++i) {
      const T* row = static_cast<const T*>(from.data) + offsets[i];
      for (Index l = 0; l < columns.count; ++l) to[i][l] = row[steps[l]];
    }
  }

  static void pack_right(T* to, const Matrix& from, Range columns, Range depth) {
    Index offsets[kColumns], steps[greater(kChunk, kRun)];
    from.rows.offsets(columns.first, columns.count, offsets);
    from.columns.offsets(depth.first, depth.count, steps);
    pack_panels(to, static_cast<const T*>(from.data), offsets, columns.count, steps, depth.count);
  }

  // One strip against all the columns, for one run of k and one chunk of l.
  __attribute__((noinline)) static void add_strip(Packed& packed, Index first, Index width,
                                                  Index run, Index depth) {
    alignas(64) T weighted[kStrip][kChunk], sums[kStrip][kColumns] = {};
    for (Index k = 0; k < run; ++k) {
      for (Index l = 0; l < depth; l += kLanes<T>) {
        const Vec<T> weights = load(packed.weights[k] + l);
        GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
          store(weighted[r] + l, weights * load(packed.left_a[first + r] + l));
        }
      }
      for (Index j = 0; j < width; j += kPanel<T>) {
        const T* right_s = packed.right_s + j * run + k * kPanel<T>;
        multiply_with([&](int r, Index l) { return weighted[r][l]; }, packed.right_a + j * depth,
                      depth, width - j,
                      [&](int r, int v, Vec<T> product) {
                        T* cell = sums[r] + j + v * kLanes<T>;
                        const Vec<T> s =
                            packed.left_s[first + r][k] * load(right_s + v * kLanes<T>);
                        store(cell, load(cell) + product * s);
                      });
      }
    }
    for (int r = 0; r < kStrip; ++r) add_widened(packed.sums[first + r], sums[r], kColumns);
  }

  void compute(Range rows, Range columns, Packed& packed) const {
    fill_zero(packed.sums[0], round_up(rows.count, kStrip) * kColumns);
    for (Index chunk = 0; chunk < chunks_.count; ++chunk) {
      const Range depth = chunks_[chunk];
      pack_rows(packed.left_a, job_.left_a, rows, depth);
      pack_right(packed.right_a, job_.right_a, columns, depth);
      for (Index index = 0; index < runs_.count; ++index) {
        const Range run = runs_[index];
        pack_rows(packed.left_s, job_.left_s, rows, run);
        pack_rows(packed.weights, job_.weights, run, depth);
        pack_right(packed.right_s, job_.right_s, columns, run);
        for (Index i = 0; i < rows.count; i += kStrip) {
          add_strip(packed, i, columns.count, run.count, depth.count);
        }
      }
    }
    for (Index i = 0; i < rows.count; ++i)
      add_row(job_.out, rows.first + i, columns, packed.sums[i]);
  }

  const PairScores& job_;
  const int threads_;
  const Blocks rows_, columns_, chunks_, runs_;
  const Arrays<Packed> packed_;
};

}  // namespace

namespace GENGAP_ISA {

void pair_scores(const PairScores& job, int threads) {
  if (job.dtype == Dtype::f32) return PairScoresKernel<float>(job, threads).run();
  PairScoresKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
