#include "runtime.h"

#include <algorithm>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace gengap {

namespace {
constexpr std::size_t kCacheLine = 64;
}

Index Axes::offset(Index index) const {
  Index total = 0;
  for (int axis = rank - 1; axis > 0; --axis) {
    total += index % size[axis] * stride[axis];
    index /= size[axis];
  }
  return total + index * stride[0];
}

void Axes::offsets(Index first, Index count, Index* out) const {
  if (count <= 0) return;
  const int last = rank - 1;
  Index digit[kMaxRank];
  Index rest = first;
  for (int axis = last; axis >= 0; --axis) {
    digit[axis] = rest % size[axis];
    rest /= size[axis];
  }
  const Index step = stride[last];
  Index position = offset(first);
  while (count > 0) {
    const Index run = std::min(count, size[last] - digit[last]);
    for (Index k = 0; k < run; ++k) out[k] = position + k * step;
    out += run;
    count -= run;
    position -= digit[last] * step;
    digit[last] = 0;
    for (int axis = last - 1; axis >= 0; --axis) {
      position += stride[axis];
      if (++digit[axis] < size[axis]) break;
      position -= size[axis] * stride[axis];
      digit[axis] = 0;
    }
  }
}

Scratch::Scratch(Index slots, Index count, std::size_t item_bytes) {
  std::size_t bytes;
  if (__builtin_mul_overflow(count + kCacheLine, item_bytes, &bytes)) throw std::bad_alloc();
  slot_bytes_ = bytes / kCacheLine * kCacheLine;
  if (__builtin_mul_overflow(slots, slot_bytes_, &bytes)) throw std::bad_alloc();
  memory_ = ::operator new(bytes, std::align_val_t(kCacheLine));
}

Scratch::~Scratch() { ::operator delete(memory_, std::align_val_t(kCacheLine)); }

void* Scratch::slot(Index which) const { return static_cast<char*>(memory_) + which * slot_bytes_; }

void run_items(Index items, [[maybe_unused]] int threads, void (*work)(const void*, Index, int),
               const void* context) {
#ifdef _OPENMP
  if (threads > 1 && items > 1) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index item = 0; item < items; ++item) work(context, item, omp_get_thread_num());
    return;
  }
#endif
  for (Index item = 0; item < items; ++item) work(context, item, 0);
}

bool has_threads() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

}  // namespace gengap
