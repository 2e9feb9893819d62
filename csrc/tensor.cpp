#include "tensor.h"

#include <pybind11/gil_safe_call_once.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace py = pybind11;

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
constexpr int kCpuDevice = 1, kIntCode = 0, kUnsignedCode = 1, kFloatCode = 2, kBfloatCode = 4;

// An expanded view can be of any length. This leaves room to round lengths up without overflow.
constexpr Index kMaxElements = Index{1} << 48;

Dtype dtype_of(const Exported& tensor, Values values) {
  if (values != Values::floats) {
    const int code = values == Values::signed_bytes ? kIntCode : kUnsignedCode;
    if (tensor.type_code == code && tensor.type_bits == 8 && tensor.type_lanes == 1) return {};
    throw py::type_error("codes must be uint8, and levels int8");
  }
  if (tensor.type_lanes == 1) {
    if (tensor.type_code == kFloatCode && tensor.type_bits == 64) return Dtype::f64;
    if (tensor.type_code == kFloatCode && tensor.type_bits == 32) return Dtype::f32;
    if (tensor.type_code == kFloatCode && tensor.type_bits == 16) return Dtype::f16;
    if (tensor.type_code == kBfloatCode && tensor.type_bits == 16) return Dtype::bf16;
  }
  throw py::type_error("tensors must be float64, float32, bfloat16 or float16");
}

struct Torch {
  py::object tensor_type, to_dlpack, storage_of;
};

const Torch& torch_functions() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> functions;
  const auto find = [] {
    const py::object tensor_type = py::module_::import("torch").attr("Tensor");
    return Torch{tensor_type, py::module_::import("torch.utils.dlpack").attr("to_dlpack"),
                 tensor_type.attr("untyped_storage")};
  };
  return functions.call_once_and_store_result(find).get_stored();
}

// A storage can shrink under its views, as when FSDP frees a parameter.
void require_within(const py::object& storage, const Tensor& tensor, Index item_bytes) {
  Index last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const Index start = storage.attr("data_ptr")().cast<Index>();
  const Index first = reinterpret_cast<std::intptr_t>(tensor.data) - start;
  const Index size = storage.attr("nbytes")().cast<Index>();
  require(start != 0 && first >= 0 && first + (last + 1) * item_bytes <= size,
          "a tensor reaches beyond the memory of its storage");
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Tensor borrow(py::handle object, Values values) {
  const Torch& torch = torch_functions();
  if (!py::isinstance(object, torch.tensor_type)) throw py::type_error("expected a tensor");
  const py::capsule capsule = torch.to_dlpack(object);
  const Exported& from = *capsule.get_pointer<Exported>();
  require(from.device_type == kCpuDevice, "tensors must be on the CPU");

  Tensor tensor{nullptr, dtype_of(from, values), {from.shape, from.shape + from.rank}, {}};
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
    tensor.data = static_cast<char*>(from.data) + from.byte_offset;
    require_within(torch.storage_of(object), tensor, from.type_bits / 8);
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
