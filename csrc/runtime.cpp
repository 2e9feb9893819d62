#include "runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace gengap {

namespace {

constexpr std::size_t kCacheLine = 64;

// Runs a function on each thread of a team. GCC's, LLVM's and Intel's OpenMP all export it.
using Parallel = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);

// That of the runtime which torch has loaded. Linking to the compiler's own could bring a second
// pool of threads, and the two then spin against each other.
void* find_parallel() {
  // Through torch's own library, since on aarch64 it keeps its runtime out of the global scope.
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* found = torch ? dlsym(torch, "GOMP_parallel") : nullptr;
  return found ? found : dlsym(RTLD_DEFAULT, "GOMP_parallel");
}

Parallel torch_parallel() {
  static const auto found = reinterpret_cast<Parallel>(find_parallel());
  return found;
}

struct Queue {
  Index items;
  void (*work)(const void*, Index, int);
  const void* context;
  std::atomic<Index> next_item{0};
  std::atomic<int> next_thread{0};
};

void drain(void* data) {
  Queue& queue = *static_cast<Queue*>(data);
  const int thread = queue.next_thread++;
  for (Index item; (item = queue.next_item++) < queue.items;)
    queue.work(queue.context, item, thread);
}

}  // namespace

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
#ifdef __SANITIZE_ADDRESS__
  // Or a write past one slot would land unseen in the next.
  for (Index which = 0; which < slots; ++which) {
    ASAN_POISON_MEMORY_REGION(static_cast<char*>(slot(which)) + count * item_bytes,
                              slot_bytes_ - count * item_bytes);
  }
#endif
}

Scratch::~Scratch() { ::operator delete(memory_, std::align_val_t(kCacheLine)); }

void* Scratch::slot(Index which) const { return static_cast<char*>(memory_) + which * slot_bytes_; }

void run_items(Index items, int threads, void (*work)(const void*, Index, int),
               const void* context) {
  Queue queue{items, work, context};
  if (threads == 1 || items <= 1 || !has_threads()) return drain(&queue);
  torch_parallel()(drain, &queue, threads, 0);
}

bool has_threads() { return torch_parallel() != nullptr; }

}  // namespace gengap
