// out[i, j] += the sum, over positions t of i and u of j, of (a_it · a_ju + bias) (s_it · s_ju).
//
// A row or a column below is one position of one example. A work item owns whole examples on both
// sides, so each cell of the output has one writer and a fixed order of summation.
#include "tile.h"

namespace gengap {
namespace {

constexpr Index kMaxExamples = 32 * kStrip;
constexpr Index kMaxColumns = 128;
constexpr Index kPanelBytes = 256 << 10;

// One of the two products: a with a, or s with s.
template <class T>
class Product {
 public:
  Product(const Factor& left, const Factor& right, Index columns, int threads)
      : left_(left),
        right_(right),
        depth_(left.features.length),
        chunks_(depth_, kDepth, 16),
        steps_(2, depth_),
        panels_(threads, columns * depth_) {
    left.features.offsets(0, depth_, steps_[0]);
    right.features.offsets(0, depth_, steps_[1]);
  }

  void pack(Range columns, int thread) const {
    Index offsets[kMaxColumns];
    locate(right_, columns, offsets);
    pack_panels(panels_[thread], static_cast<const T*>(right_.data), offsets, columns.count,
                steps_[1], depth_);
  }

  Strip<T> strip(Range rows) const {
    Index offsets[kStrip];
    locate(left_, rows, offsets);
    return {static_cast<const T*>(left_.data), offsets, rows.count};
  }

  void add_to(double* sums, const Strip<T>& strip, Index column, Index width, int thread) const {
    const T* panel = panels_[thread] + column * depth_;
    for (Index chunk = 0; chunk < chunks_.count; ++chunk) {
      const Range depth = chunks_[chunk];
      multiply_add(sums, kPanel<T>, strip, steps_[0] + depth.first, panel + depth.first * kPanel<T>,
                   depth.count, width);
    }
  }

 private:
  static void locate(const Factor& factor, Range rows, Index* offsets) {
    const Index positions = factor.positions.length;
    if (positions == 1) return factor.examples.offsets(rows.first, rows.count, offsets);
    for (Index done = 0; done < rows.count;) {
      const Index row = rows.first + done;
      const Index run = lesser(rows.count - done, positions - row % positions);
      const Index start = factor.examples.offset(row / positions);
      factor.positions.offsets(row % positions, run, offsets + done);
      for (const Index end = done + run; done < end; ++done) offsets[done] += start;
    }
  }

  const Factor &left_, &right_;
  const Index depth_;
  const Blocks chunks_;
  const Arrays<Index> steps_;
  const Arrays<T> panels_;
};

template <class T>
class FactoredGramKernel {
 public:
  FactoredGramKernel(const FactoredGram& job, int threads)
      : job_(job),
        threads_(threads),
        left_positions_(job.left_a.positions.length),
        right_positions_(job.right_a.positions.length),
        packed_columns_(columns_that_fit()),
        left_(job.left_a.examples.length, kMaxExamples, kStrip),
        right_(job.right_a.examples.length,
               greater(greater(packed_columns_, 64) / right_positions_, 1),
               right_positions_ == 1 ? kPanel<T> : 1),
        a_(job.left_a, job.right_a, packed_columns_, threads),
        s_(job.left_s, job.right_s, packed_columns_, threads),
        sums_(threads, left_.size * packed_columns_) {}

  void run() const {
    parallel_for(left_.count * right_.count, threads_, [&](Index item, int thread) {
      // The last columns come first: under `upper` they are the most work.
      const Range right = right_[right_.count - 1 - item / left_.count];
      const Index end = right.end() * right_positions_;
      for (Index first = right.first * right_positions_; first < end; first += packed_columns_) {
        compute(left_[item % left_.count], {first, lesser(packed_columns_, end - first)}, thread);
      }
    });
  }

 private:
  Index columns_that_fit() const {
    const Index depth = greater(job_.left_a.features.length + job_.left_s.features.length, 1);
    const Index panels = greater(kPanelBytes / (depth * kPanel<T> * Index{sizeof(T)}), 1);
    return lesser(panels * kPanel<T>, kMaxColumns);
  }

  void compute(Range examples, Range columns, int thread) const {
    if (job_.upper) {
      const Index last_needed = (columns.end() - 1) / right_positions_;
      examples.count = lesser(examples.count, last_needed + 1 - examples.first);
      if (examples.count <= 0) return;
    }
    a_.pack(columns, thread);
    s_.pack(columns, thread);
    double* sums = sums_[thread];  // examples x columns
    fill_zero(sums, examples.count * packed_columns_);

    const Index end = examples.end() * left_positions_;
    for (Index row = examples.first * left_positions_; row < end; row += kStrip) {
      const Range rows = {row, lesser(kStrip, end - row)};
      const Strip<T> a_strip = a_.strip(rows), s_strip = s_.strip(rows);
      double* owner_sums[kStrip];
      for (Index r = 0; r < rows.count; ++r) {
        owner_sums[r] = sums + ((row + r) / left_positions_ - examples.first) * packed_columns_;
      }
      const Index first_needed = job_.upper ? row / left_positions_ * right_positions_ : 0;
      for (Index j = 0; j < columns.count; j += kPanel<T>) {
        const Index width = lesser(kPanel<T>, columns.count - j);
        if (columns.first + j + width <= first_needed) continue;
        alignas(64) double a[kStrip * kPanel<T>] = {}, s[kStrip * kPanel<T>] = {};
        a_.add_to(a, a_strip, j, width, thread);
        s_.add_to(s, s_strip, j, width, thread);
        for (Index r = 0; r < rows.count; ++r) {
          for (Index c = 0; c < width; c += kLanes<double>) {
            const Doubles product =
                (load(a + r * kPanel<T> + c) + job_.bias) * load(s + r * kPanel<T> + c);
            store(owner_sums[r] + j + c, load(owner_sums[r] + j + c) + product);
          }
        }
      }
    }
    write(examples, columns, sums);
  }

  void write(Range examples, Range columns, const double* sums) const {
    Index cells[kMaxColumns];
    for (Index j = 0; j < columns.count; ++j) {
      cells[j] = (columns.first + j) / right_positions_ * job_.out.column_stride;
    }
    for (Index i = 0; i < examples.count; ++i) {
      double* row = job_.out.data + (examples.first + i) * job_.out.row_stride;
      for (Index j = 0; j < columns.count; ++j) row[cells[j]] += sums[i * packed_columns_ + j];
    }
  }

  const FactoredGram& job_;
  const int threads_;
  const Index left_positions_, right_positions_, packed_columns_;
  const Blocks left_, right_;  // of examples
  const Product<T> a_, s_;
  const Arrays<double> sums_;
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
