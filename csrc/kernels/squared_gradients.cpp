// out += the sum over examples of (a[i]ᵀ · s[i])², elementwise. A gradient is squared while it is
// still in registers, and never stored.
#include "block.h"

namespace gengap {
namespace {

template <class T>
class SquaredGradientsKernel {
 public:
  SquaredGradientsKernel(const SquaredGradients& job, int threads)
      : job_(job),
        threads_(threads),
        positions_(job.a.positions.length),
        rows_(job.a.features.length, kRowBlock, kStrip),
        columns_(job.s.features.length, kColumnBlock<T>, kPanel<T>),
        runs_(job.a.examples.length, greater(kDepth / positions_, 1)),
        chunks_(positions_, kDepth, 16),
        panels_(threads, (columns_.size + kPackedRows) * kDepth),
        sums_(threads, chunks_.count == 1 ? 0 : rows_.size * columns_.size) {}

  void run() const {
    parallel_for(rows_.count * columns_.count, threads_, [&](Index item, int thread) {
      const Range rows = rows_[item / columns_.count], columns = columns_[item % columns_.count];
      Index a_features[kRowBlock], s_features[kColumnBlock<T>];
      job_.a.features.offsets(rows.first, rows.count, a_features);
      job_.s.features.offsets(columns.first, columns.count, s_features);
      const Block block{rows, columns, a_features, s_features, panels_[thread]};
      for (Index run = 0; run < runs_.count; ++run) {
        if (chunks_.count == 1) {
          add_short(block, runs_[run]);
        } else {
          add_long(block, run, sums_[thread]);
        }
      }
    });
  }

 private:
  struct Block {
    Range rows, columns;
    const Index *a_features, *s_features;
    T* panels;
  };

  // The positions of a run of examples, one after the other.
  void steps_of(const Factor& factor, Range examples, Index* steps) const {
    for (Index e = 0; e < examples.count; ++e) {
      const Index start = factor.examples.offset(examples.first + e);
      factor.positions.offsets(0, positions_, steps + e * positions_);
      for (Index k = 0; k < positions_; ++k) steps[e * positions_ + k] += start;
    }
  }

  // Examples whose positions all fit in one panel.
  void add_short(const Block& block, Range examples) const {
    const Index depth = examples.count * positions_;
    Index a_steps[kDepth], s_steps[kDepth];
    steps_of(job_.a, examples, a_steps);
    steps_of(job_.s, examples, s_steps);
    pack_panels(block.panels, static_cast<const T*>(job_.s.data), block.s_features,
                block.columns.count, s_steps, depth);
    const auto add_strip = [&](Index i, const Strip<T>& strip, const Index* steps) {
      const Index height = lesser(kStrip, block.rows.count - i);
      for (Index j = 0; j < block.columns.count; j += kPanel<T>) {
        const Index width = lesser(kPanel<T>, block.columns.count - j);
        Tile<T> squares = {};
        for (Index k = 0; k < depth; k += positions_) {
          add_square(squares, strip, steps + k, block.panels + j * depth + k * kPanel<T>, width);
        }
        for (Index r = 0; r < height; ++r) {
          add_row(job_.out, block.rows.first + i + r, {block.columns.first + j, width},
                  squares.values[r]);
        }
      }
    };
    for_each_strip(static_cast<const T*>(job_.a.data), block.a_features, block.rows.count, a_steps,
                   depth, block.columns.count > kPanel<T>, block.panels + columns_.size * kDepth,
                   add_strip);
  }

  __attribute__((noinline)) void add_square(Tile<T>& squares, const Strip<T>& strip,
                                            const Index* steps, const T* panel, Index width) const {
    multiply_with([&](int r, Index k) { return strip.rows[r][steps[k]]; }, panel, positions_, width,
                  [&](int r, int v, Vec<T> sum) {
                    T* cells = squares.values[r] + v * kLanes<T>;
                    store(cells, load(cells) + sum * sum);
                  });
  }

  // One example with more positions, whose gradient is summed in float64.
  void add_long(const Block& block, Index example, double* sums) const {
    const T* a = static_cast<const T*>(job_.a.data) + job_.a.examples.offset(example);
    const T* s = static_cast<const T*>(job_.s.data) + job_.s.examples.offset(example);
    block_products<T>(sums, columns_.size, {a, block.a_features, block.rows.count, job_.a.positions},
                      {s, block.s_features, block.columns.count, job_.s.positions}, chunks_,
                      {0, chunks_.count}, block.panels, [](Index) { return Index{0}; });
    for (Index i = 0; i < block.rows.count; ++i) {
      double* row = sums + i * columns_.size;
      for (Index j = 0; j < block.columns.count; ++j) row[j] *= row[j];
      add_row(job_.out, block.rows.first + i, block.columns, row);
    }
  }

  const SquaredGradients& job_;
  const int threads_;
  const Index positions_;
  const Blocks rows_, columns_, runs_, chunks_;
  const Arrays<T> panels_;
  const Arrays<double> sums_;
};

}  // namespace

namespace GENGAP_ISA {

void squared_gradients(const SquaredGradients& job, int threads) {
  if (!job.a.positions.length) return;
  if (job.dtype == Dtype::f32) return SquaredGradientsKernel<float>(job, threads).run();
  SquaredGradientsKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
