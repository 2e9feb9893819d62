// Torch tensors, borrowed for the length of a call without linking to torch.
//
// Torch itself states the pointer, dtype, shape and strides, through DLPack, so no caller can pass
// ones that disagree. A NumPy view would too, but it makes the storage unresizable for good.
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

enum class Values { floats, unsigned_bytes, signed_bytes };

// Throws unless `object` is a CPU tensor of such values that lies within its storage. Only floats
// have a dtype.
Tensor borrow(pybind11::handle object, Values values = Values::floats);

// Throws std::invalid_argument, which Python sees as ValueError.
void require(bool condition, const char* message);

}  // namespace gengap
