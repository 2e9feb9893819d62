// Adds each example's a[i]ᵀ · s[i], times a table of scales, into its row of buckets. A gradient is
// folded in a tile at a time, and never stored.
#include "block.h"

namespace gengap {
namespace {

// They share each block of scales, and their buckets stay in L2.
constexpr Index kExamplesTogether = 4;
// A block of one position: a run of columns that stays in L1, and scales that stay in L2.
constexpr Index kLongestRun = 2048, kScalesTogether = 32768;

constexpr Index kTurn = 0x9E3779B1;

// How far one lap round the buckets is turned. It is kept, as it takes four divisions.
struct Turn {
  Index lap, by;
};

template <class T>
class SketchKernel {
 public:
  SketchKernel(const SketchGradients& job, int threads)
      : job_(job),
        threads_(threads),
        is_single_(job.a.positions.length == 1),
        width_(job.s.features.length),
        columns_(width_, is_single_ ? kLongestRun : kColumnBlock<T>, kPanel<T>),
        rows_(job.a.features.length,
              is_single_ ? lesser(kScalesTogether / columns_.size, kRowBlock) : kRowBlock, kStrip),
        examples_(job.a.examples.length,
                  lesser(kExamplesTogether, divide_up(job.a.examples.length, threads))),
        chunks_(job.a.positions.length, kDepth, 16),
        panels_(threads, is_single_ ? kLongestRun : (columns_.size + kPackedRows) * kDepth) {}

  void run() const {
    parallel_for(examples_.count, threads_, [&](Index item, int thread) {
      Index a_features[kRowBlock], s_features[kLongestRun];
      for (Index c = 0; c < columns_.count; ++c) {
        job_.s.features.offsets(columns_[c].first, columns_[c].count, s_features);
        const bool is_run = consecutive(s_features, columns_[c].count);
        for (Index r = 0; r < rows_.count; ++r) {
          job_.a.features.offsets(rows_[r].first, rows_[r].count, a_features);
          for (Index e = examples_[item].first; e < examples_[item].end(); ++e) {
            const Block block{rows_[r],
                              columns_[c],
                              a_features,
                              s_features,
                              static_cast<const T*>(job_.a.data) + job_.a.examples.offset(e),
                              static_cast<const T*>(job_.s.data) + job_.s.examples.offset(e),
                              static_cast<T*>(job_.out.data) + job_.out.rows.offset(e),
                              panels_[thread]};
            is_single_ ? add_single(block, is_run) : add_deep(block);
          }
        }
      }
    });
  }

 private:
  struct Block {
    Range rows, columns;
    const Index *a_features, *s_features;
    const T *a, *s;
    T *buckets, *panels;
  };

  // A part of one row of the gradient is `factor` times `values`.
  GENGAP_INLINE void fold(T* buckets, Turn& turn, Index row, Range columns, T factor,
                          const T* values) const {
    const T* scales = static_cast<const T*>(job_.scales.data) + job_.scales.rows.offset(row);
    scales += columns.first;
    const Index period = job_.out.columns.length, first = job_.first + row * width_ + columns.first;
    for (Index k = 0; k < columns.count;) {
      const Index lap = (first + k) / period, place = first + k - lap * period;
      if (lap != turn.lap) turn = {lap, lap % period * (lap % period) % period * kTurn % period};
      const Index bucket = place + turn.by - (place + turn.by < period ? 0 : period);
      const Index end = lesser(columns.count, k + period - greater(place, bucket));
      T* cell = buckets + bucket;
      for (; k + kLanes<T> <= end; k += kLanes<T>, cell += kLanes<T>) {
        store(cell, load(cell) + factor * load(values + k) * load(scales + k));
      }
      for (; k < end; ++k) *cell++ += factor * values[k] * scales[k];
    }
  }

  void add_single(const Block& block, bool is_run) const {
    for (Index j = 0; !is_run && j < block.columns.count; ++j) {
      block.panels[j] = block.s[block.s_features[j]];
    }
    Turn turn{};
    const T* values = is_run ? block.s + block.s_features[0] : block.panels;
    for (Index i = 0; i < block.rows.count; ++i) {
      const T factor = block.a[block.a_features[i]];
      fold(block.buckets, turn, block.rows.first + i, block.columns, factor, values);
    }
  }

  void add_deep(const Block& block) const {
    Index a_steps[kDepth], s_steps[kDepth];
    Turn turn{};
    for (Index chunk = 0; chunk < chunks_.count; ++chunk) {
      const Range depth = chunks_[chunk];
      job_.a.positions.offsets(depth.first, depth.count, a_steps);
      job_.s.positions.offsets(depth.first, depth.count, s_steps);
      pack_panels(block.panels, block.s, block.s_features, block.columns.count, s_steps,
                  depth.count);
      const auto add_strip = [&](Index i, const Strip<T>& strip, const Index* steps) {
        alignas(64) T tile[kStrip][kColumnBlock<T>];
        for (Index j = 0; j < block.columns.count; j += kPanel<T>) {
          multiply(tile[0] + j, kColumnBlock<T>, strip, steps, block.panels + j * depth.count,
                   depth.count, lesser(kPanel<T>, block.columns.count - j));
        }
        for (Index r = 0; r < lesser(kStrip, block.rows.count - i); ++r) {
          fold(block.buckets, turn, block.rows.first + i + r, block.columns, 1, tile[r]);
        }
      };
      for_each_strip(block.a, block.a_features, block.rows.count, a_steps, depth.count,
                     block.columns.count > kPanel<T>, block.panels + columns_.size * kDepth,
                     add_strip);
    }
  }

  const SketchGradients& job_;
  const int threads_;
  const bool is_single_;
  const Index width_;
  const Blocks columns_, rows_, examples_, chunks_;
  const Arrays<T> panels_;
};

}  // namespace

namespace GENGAP_ISA {

void sketch_gradients(const SketchGradients& job, int threads) {
  if (!job.a.examples.length || !job.a.positions.length) return;
  if (!job.a.features.length || !job.s.features.length) return;
  if (job.dtype == Dtype::f32) return SketchKernel<float>(job, threads).run();
  SketchKernel<double>(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
