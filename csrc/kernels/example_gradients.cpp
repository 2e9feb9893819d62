// out[i] = a[i]ᵀ · s[i], summed over positions. The patches in a are read in place.
#include "block.h"

namespace gengap {
namespace {

constexpr Index kOutputRows = 128 * kStrip;
// With no more features in a, as in a first convolution, s takes as long to read as to multiply.
constexpr Index kFewFeatures = 16 * kStrip;

template <class T>
class ExampleGradientsKernel {
 public:
  ExampleGradientsKernel(const ExampleGradients& job, int threads)
      : job_(job),
        threads_(threads),
        rows_(job.a.features.length, kOutputRows, kStrip),
        columns_(job.s.features.length, kColumnBlock<T>, kPanel<T>),
        chunks_(job.a.positions.length, kDepth, 16),
        panels_(threads, (columns_.size + kPackedRows) * chunks_.size),
        sums_(threads, chunks_.count == 1 ? 0 : rows_.size * columns_.size) {}

  void run() const {
    const Index blocks = rows_.count * columns_.count;
    // A thread takes a run of such examples, so that it can fetch the next one's s.
    const Index examples = job_.a.examples.length;
    const bool waits = blocks == 1 && rows_.length <= kFewFeatures;
    const Blocks runs(examples, waits ? divide_up(examples + 1, 8 * threads_) : 1);
    parallel_for(runs.count * blocks, threads_, [&](Index item, int thread) {
      const Range run = runs[item / blocks];
      for (Index example = run.first; example < run.end(); ++example) {
        compute(example, rows_[item % rows_.count], columns_[item % blocks / rows_.count],
                panels_[thread], sums_[thread], example + 1 < run.end());
      }
    });
  }

 private:
  // Right if the example's s is one block of memory, and harmless if not.
  Ahead ahead_of(Index example) const {
    const Index products = divide_up(rows_.length, kStrip) * divide_up(columns_.length, kPanel<T>);
    return {static_cast<const T*>(job_.s.data) + job_.s.examples.offset(example),
            divide_up(columns_.length * sizeof(T), products)};
  }

  void compute(Index example, Range rows, Range columns, T* panels, double* sums,
               bool has_next) const {
    const T* a = static_cast<const T*>(job_.a.data) + job_.a.examples.offset(example);
    const T* s = static_cast<const T*>(job_.s.data) + job_.s.examples.offset(example);
    T* out = static_cast<T*>(job_.out.data) + job_.out.examples.offset(example);
    Index a_features[kOutputRows], out_rows[kOutputRows];
    Index s_features[kColumnBlock<T>], out_columns[kColumnBlock<T>];
    job_.a.features.offsets(rows.first, rows.count, a_features);
    job_.s.features.offsets(columns.first, columns.count, s_features);
    job_.out.positions.offsets(rows.first, rows.count, out_rows);
    job_.out.features.offsets(columns.first, columns.count, out_columns);
    const bool row_major = job_.out.positions.rank == 1 && consecutive(out_columns, columns.count);
    const auto write = [&](const auto* values, Index stride, Range part_rows, Range part_columns) {
      for (Index i = 0; i < part_rows.count; ++i) {
        T* row = out + out_rows[part_rows.first + i];
        if (row_major) {
          row += out_columns[part_columns.first];
          for (Index j = 0; j < part_columns.count; ++j) {
            row[j] = static_cast<T>(values[i * stride + j]);
          }
          continue;
        }
        for (Index j = 0; j < part_columns.count; ++j) {
          row[out_columns[part_columns.first + j]] = static_cast<T>(values[i * stride + j]);
        }
      }
    };

    if (chunks_.count != 1) {
      block_products<T>(sums, columns_.size, {a, a_features, rows.count, job_.a.positions},
                        {s, s_features, columns.count, job_.s.positions}, chunks_,
                        {0, chunks_.count}, panels, [](Index) { return Index{0}; },
                        has_next ? ahead_of(example + 1) : Ahead{});
      return write(sums, columns_.size, {0, rows.count}, {0, columns.count});
    }
    // One chunk needs no sums in float64, so its tiles go straight to the output.
    const Index depth = chunks_[0].count;
    Index a_steps[kDepth], s_steps[kDepth];
    job_.a.positions.offsets(0, depth, a_steps);
    job_.s.positions.offsets(0, depth, s_steps);
    pack_panels(panels, s, s_features, columns.count, s_steps, depth);
    const auto write_strip = [&](Index i, const Strip<T>& strip, const Index* steps) {
      const Index height = lesser(kStrip, rows.count - i);
      for (Index j = 0; j < columns.count; j += kPanel<T>) {
        const Index width = lesser(kPanel<T>, columns.count - j);
        if (row_major && height == kStrip && width % kLanes<T> == 0) {
          multiply(out + out_rows[i] + out_columns[j], job_.out.positions.stride[0], strip, steps,
                   panels + j * depth, depth, width);
        } else {
          Tile<T> tile;
          multiply(tile.values[0], kPanel<T>, strip, steps, panels + j * depth, depth, width);
          write(tile.values[0], kPanel<T>, {i, height}, {j, width});
        }
      }
    };
    for_each_strip(a, a_features, rows.count, a_steps, depth, columns.count > kPanel<T>,
                   panels + columns_.size * depth, write_strip);
  }

  const ExampleGradients& job_;
  const int threads_;
  const Blocks rows_, columns_, chunks_;
  const Arrays<T> panels_;
  const Arrays<double> sums_;
};

}  // namespace

namespace GENGAP_ISA {

void example_gradients(const ExampleGradients& job, int threads) {
  if (job.dtype == Dtype::f32) return ExampleGradientsKernel<float>(job, threads).run();
  ExampleGradientsKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
