#include "tensor.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace gengap {

namespace {

// The start of what a capsule named "dltensor" points to, as DLPack's ABI fixes it.
struct Exported {
  void* data;
  std::int32_t device_type, device_index;
  std::int32_t rank;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const Index* shape;
  const Index* strides;  // null for a row-major tensor
  std::uint64_t byte_offset;
};
constexpr int kCpuDevice = 1, kFloatCode = 2, kBfloatCode = 4;

// An expanded view can be of any length. This leaves room to round lengths up without overflow.
constexpr Index kMaxElements = Index{1} << 48;

Dtype dtype_of(const Exported& tensor) {
  if (tensor.type_lanes == 1) {
    if (tensor.type_code == kFloatCode && tensor.type_bits == 64) return Dtype::f64;
    if (tensor.type_code == kFloatCode && tensor.type_bits == 32) return Dtype::f32;
    if (tensor.type_code == kFloatCode && tensor.type_bits == 16) return Dtype::f16;
    if (tensor.type_code == kBfloatCode && tensor.type_bits == 16) return Dtype::bf16;
  }
  throw pybind11::type_error("tensors must be float64, float32, bfloat16 or float16");
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Tensor borrow(pybind11::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    throw pybind11::type_error("expected an unused DLPack capsule");
  }
  const auto& from = *static_cast<const Exported*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  require(from.device_type == kCpuDevice, "tensors must be on the CPU");

  Tensor tensor{nullptr, dtype_of(from), {from.shape, from.shape + from.rank}, {}};
  tensor.strides.resize(from.rank);
  Index elements = 1;
  bool empty = false;
  for (int axis = from.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = from.strides ? from.strides[axis] : elements;
    empty |= from.shape[axis] == 0;
    const Index size = std::max<Index>(from.shape[axis], 1);
    require(size <= kMaxElements / elements, "a tensor has too many elements");
    elements *= size;
  }
  if (!empty) {
    require(from.data != nullptr, "a tensor has no memory of its own");
    tensor.data = static_cast<char*>(from.data) + from.byte_offset;
  }
  return tensor;
}

Axes Tensor::fold(int first, int last) const {
  Axes axes{0, 1, {}, {}};
  for (int axis = first; axis < last; ++axis) {
    axes.length *= shape[axis];
    if (shape[axis] == 1) continue;
    if (axes.rank > 0 && axes.stride[axes.rank - 1] == shape[axis] * strides[axis]) {
      axes.size[axes.rank - 1] *= shape[axis];
    } else {
      require(axes.rank < Axes::kMaxRank, "a strided tensor has too many axes");
      axes.size[axes.rank++] = shape[axis];
    }
    axes.stride[axes.rank - 1] = strides[axis];
  }
  if (axes.length <= 1) return Axes{1, axes.length, {1}, {1}};
  return axes;
}

Tensor Tensor::ordered_like(const Tensor& guide) const {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int x, int y) { return guide.strides[x] > guide.strides[y]; });
  Tensor ordered = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    ordered.shape[axis] = shape[order[axis]];
    ordered.strides[axis] = strides[order[axis]];
  }
  return ordered;
}

}  // namespace gengap
