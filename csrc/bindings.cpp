// Checks every argument from Python, then runs a kernel with the GIL released.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <initializer_list>
#include <optional>
#include <utility>

#include "isa.h"
#include "tensor.h"

namespace py = pybind11;

namespace gengap {
namespace {

constexpr int kMaxThreads = 1024;
// The levels of so many bytes of signs add up within 32 bits.
constexpr Index kMaxCodeBytes = 1 << 20;

// Owning references, so that another thread cannot free a tensor by changing the caller's list.
using Tensors = std::vector<py::object>;
// A tensor, and how many of its last axes are the columns.
using MatrixArgument = std::pair<py::object, int>;
// A tensor, and how many of its axes are positions and features.
using FactorArgument = std::tuple<py::object, int, int>;

// Reads the operands of one kernel, which must all be float32 or all be float64.
class Operands {
 public:
  Dtype dtype() const { return *dtype_; }

  Matrix matrix(const MatrixArgument& argument) {
    const Tensor tensor = read(argument.first);
    require(argument.second >= 0 && argument.second <= tensor.rank(), "too few axes in a matrix");
    const int split = tensor.rank() - argument.second;
    return {tensor.data, tensor.fold(0, split), tensor.fold(split, tensor.rank())};
  }

  Factor factor(const FactorArgument& argument) {
    const auto& [object, position_axes, feature_axes] = argument;
    const Tensor tensor = read(object);
    require(
        position_axes >= 0 && feature_axes >= 0 && position_axes <= tensor.rank() - feature_axes,
        "too few axes in a factor");
    const int features = tensor.rank() - feature_axes, positions = features - position_axes;
    return {tensor.data, tensor.fold(0, positions), tensor.fold(positions, features),
            tensor.fold(features, tensor.rank())};
  }

 private:
  Tensor read(py::handle object) {
    Tensor tensor = borrow(object);
    if (!dtype_) dtype_ = tensor.dtype;
    if (tensor.dtype != *dtype_ || (*dtype_ != Dtype::f32 && *dtype_ != Dtype::f64)) {
      throw py::type_error("operands must be all float32 or all float64");
    }
    return tensor;
  }

  std::optional<Dtype> dtype_;
};

void require_writable(std::initializer_list<Axes> groups) {
  for (const Axes& axes : groups) {
    if (axes.length == 0) return;
  }
  for (const Axes& axes : groups) {
    for (int axis = 0; axis < axes.rank; ++axis) {
      require(axes.stride[axis] != 0, "the output must not be an expanded view");
    }
  }
}

Sums sums(py::handle object, Index rows, Index columns) {
  const Tensor tensor = borrow(object);
  if (tensor.dtype != Dtype::f64) throw py::type_error("the output must be float64");
  require(tensor.shape == std::vector<Index>{rows, columns}, "the output has the wrong shape");
  require_writable({tensor.fold(0, 1), tensor.fold(1, 2)});
  return {static_cast<double*>(tensor.data), tensor.strides[0], tensor.strides[1]};
}

void require_same_rows(const Factor& a, const Factor& s) {
  require(a.examples.length == s.examples.length && a.positions.length == s.positions.length,
          "the two factors differ in their examples or positions");
}

void require_consecutive_columns(const Matrix& matrix) {
  require(!matrix.rows.length || (matrix.columns.rank == 1 && matrix.columns.stride[0] == 1),
          "the columns of a matrix must be consecutive");
}

void require_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the number of threads is out of range");
}

template <class Job>
void run(void (*kernel)(const Job&, int), const Job& job, int threads) {
  require_threads(threads);
  py::gil_scoped_release released;
  kernel(job, threads);
}

Flattened flattened(const Tensor& tensor, const Tensor& guide) {
  return {tensor.data, tensor.dtype, tensor.ordered_like(guide).fold(0, tensor.rank())};
}

void layer_moments(const std::string& isa, int threads, py::object out, const Tensors& a,
                   const std::optional<Tensors>& b,
                   const std::optional<std::vector<std::pair<double, double>>>& scales) {
  require(!b || b->size() == a.size(), "the two lists differ in length");
  require(!scales || scales->size() == a.size(), "there must be one pair of scales for each layer");
  std::vector<Layer> layers(a.size());
  for (std::size_t i = 0; i < a.size(); ++i) {
    const Tensor first = borrow(a[i]);
    layers[i].a = flattened(first, first);
    if (b) {
      const Tensor second = borrow((*b)[i]);
      require(first.shape == second.shape, "the two sides of a layer differ in shape");
      layers[i].b = flattened(second, first);
    }
    std::tie(layers[i].scale_a, layers[i].scale_b) = scales ? (*scales)[i] : std::pair(1.0, 1.0);
  }
  const Index count = static_cast<Index>(layers.size());
  const LayerMoments job{layers.data(), count, b.has_value(), sums(out, count, b ? 3 : 1)};
  run(kernels_named(isa).layer_moments, job, threads);
}

void factored_gram(const std::string& isa, int threads, py::object out,
                   const FactorArgument& left_a, const FactorArgument& left_s,
                   const FactorArgument& right_a, const FactorArgument& right_s, bool bias,
                   bool upper) {
  Operands operands;
  const Factor la = operands.factor(left_a), ls = operands.factor(left_s);
  const Factor ra = operands.factor(right_a), rs = operands.factor(right_s);
  require_same_rows(la, ls);
  require_same_rows(ra, rs);
  require(la.features.length == ra.features.length && ls.features.length == rs.features.length,
          "the two sides differ in their features");
  const Sums result = sums(out, la.examples.length, ra.examples.length);
  const FactoredGram job{operands.dtype(), la, ls, ra, rs, bias ? 1.0 : 0.0, upper, result};
  run(kernels_named(isa).factored_gram, job, threads);
}

void example_gradients(const std::string& isa, int threads, const FactorArgument& out,
                       const FactorArgument& inputs, const FactorArgument& gradients) {
  Operands operands;
  const Factor a = operands.factor(inputs), s = operands.factor(gradients);
  const Factor g = operands.factor(out);
  require_same_rows(a, s);
  require(g.examples.length == a.examples.length && g.positions.length == a.features.length &&
              g.features.length == s.features.length,
          "the output has the wrong shape");
  require_writable({g.examples, g.positions, g.features});
  run(kernels_named(isa).example_gradients, ExampleGradients{operands.dtype(), a, s, g}, threads);
}

void squared_gradients(const std::string& isa, int threads, py::object out,
                       const FactorArgument& inputs, const FactorArgument& gradients) {
  Operands operands;
  const Factor a = operands.factor(inputs), s = operands.factor(gradients);
  require_same_rows(a, s);
  const SquaredGradients job{operands.dtype(), a, s,
                             sums(out, a.features.length, s.features.length)};
  run(kernels_named(isa).squared_gradients, job, threads);
}

void dense_gram(const std::string& isa, int threads, py::object out, const MatrixArgument& left,
                const MatrixArgument& right, bool upper) {
  Operands operands;
  const Matrix l = operands.matrix(left), r = operands.matrix(right);
  require(l.columns.length == r.columns.length, "the two sides differ in their columns");
  const DenseGram job{operands.dtype(), l, r, upper, sums(out, l.rows.length, r.rows.length)};
  run(kernels_named(isa).dense_gram, job, threads);
}

void pair_scores(const std::string& isa, int threads, py::object out, py::object left_a,
                 py::object left_s, py::object right_a, py::object right_s, py::object weights) {
  Operands operands;
  const Matrix la = operands.matrix({left_a, 1}), ls = operands.matrix({left_s, 1});
  const Matrix ra = operands.matrix({right_a, 1}), rs = operands.matrix({right_s, 1});
  const Matrix d = operands.matrix({weights, 1});
  require(la.rows.length == ls.rows.length && ra.rows.length == rs.rows.length,
          "the two factors differ in their examples");
  require(la.columns.length == d.columns.length && ra.columns.length == d.columns.length &&
              ls.columns.length == d.rows.length && rs.columns.length == d.rows.length,
          "the weights do not match the factors' features");
  const Sums result = sums(out, la.rows.length, ra.rows.length);
  run(kernels_named(isa).pair_scores, PairScores{operands.dtype(), la, ls, ra, rs, d, result},
      threads);
}

void sketch_gradients(const std::string& isa, int threads, py::object out,
                      const FactorArgument& rows, const FactorArgument& columns, py::object scales,
                      Index first) {
  Operands operands;
  const Factor a = operands.factor(rows), s = operands.factor(columns);
  const Matrix table = operands.matrix({scales, 1}), buckets = operands.matrix({out, 1});
  require_same_rows(a, s);
  require(table.rows.length == a.features.length && table.columns.length == s.features.length,
          "the scales do not match the factors' features");
  require(buckets.rows.length == a.examples.length, "the output has the wrong shape");
  require(buckets.columns.length > 0 && buckets.columns.length <= 8 * kMaxCodeBytes,
          "the number of buckets is out of range");
  require(first >= 0 && first < Index{1} << 48, "the first element is out of range");
  require_consecutive_columns(table);
  require_consecutive_columns(buckets);
  require_writable({buckets.rows, buckets.columns});
  const SketchGradients job{operands.dtype(), a, s, table, first, buckets};
  run(kernels_named(isa).sketch_gradients, job, threads);
}

Matrix bytes(py::handle object, Values values) {
  const Tensor tensor = borrow(object, values);
  require(tensor.rank() == 2, "codes and levels must be matrices");
  const Matrix matrix{tensor.data, tensor.fold(0, 1), tensor.fold(1, 2)};
  require_consecutive_columns(matrix);
  return matrix;
}

void sign_scores(const std::string& isa, int threads, py::object out, py::object packed,
                 py::object questions) {
  const Matrix codes = bytes(packed, Values::unsigned_bytes);
  const Matrix levels = bytes(questions, Values::signed_bytes);
  require(levels.columns.length == 8 * codes.columns.length, "each bit needs one level");
  require(codes.columns.length <= kMaxCodeBytes, "a row has too many bytes");
  const SignScores job{codes, levels, sums(out, codes.rows.length, levels.rows.length)};
  run(kernels_named(isa).sign_scores, job, threads);
}

#ifdef GENGAP_DEVELOPMENT
double fma_probe(const std::string& isa, int threads, Index rounds) {
  require_threads(threads);
  const Kernels& kernels = kernels_named(isa);
  py::gil_scoped_release released;
  return kernels.fma_probe(rounds, threads);
}
#endif

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : runnable_kernels()) names.push_back(kernels.name);
  return names;
}

}  // namespace
}  // namespace gengap

PYBIND11_MODULE(_native, module) {
  module.def("layer_moments", gengap::layer_moments);
  module.def("factored_gram", gengap::factored_gram);
  module.def("example_gradients", gengap::example_gradients);
  module.def("squared_gradients", gengap::squared_gradients);
  module.def("dense_gram", gengap::dense_gram);
  module.def("pair_scores", gengap::pair_scores);
  module.def("sketch_gradients", gengap::sketch_gradients);
  module.def("sign_scores", gengap::sign_scores);
#ifdef GENGAP_DEVELOPMENT
  module.def("fma_probe", gengap::fma_probe);
#endif
  module.def("instruction_sets", gengap::instruction_sets);
  module.def("has_threads", gengap::has_threads);
}
