// Tensors as they arrive from Python: DLPack capsules, borrowed for the length of a call.
//
// A capsule states its own dtype, shape and strides, so no caller can pass a pointer that
// disagrees with them. A NumPy view would too, but it makes a tensor's storage unresizable for good.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "jobs.h"

namespace gengap {

struct Tensor {
  void* data;
  Dtype dtype;
  std::vector<Index> shape, strides;

  int rank() const { return static_cast<int>(shape.size()); }

  // Axes first to last - 1 as one, merged where their strides allow it.
  Axes fold(int first, int last) const;

  // Reorders the axes to follow the memory of `guide`, which has the same shape.
  Tensor ordered_like(const Tensor& guide) const;
};

Tensor borrow(pybind11::handle capsule);

// Throws std::invalid_argument, which Python sees as ValueError.
void require(bool condition, const char* message);

}  // namespace gengap
