// Index arithmetic, threads and scratch memory.
//
// Kernels are compiled once for each instruction set. An inline function that they shared, one
// from the standard library included, could be linked in its AVX-512 form into the baseline path.
// So all that they share is defined out of line, in runtime.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gengap {

using Index = std::int64_t;

// Several axes of a strided tensor, walked in row-major order as if they were one.
struct Axes {
  static constexpr int kMaxRank = 16;
  int rank;
  Index length;  // the product of the sizes
  Index size[kMaxRank];
  Index stride[kMaxRank];

  Index offset(Index index) const;
  void offsets(Index first, Index count, Index* out) const;
};

// Equal slots of uninitialized memory, each aligned to a cache line. Throws std::bad_alloc, so
// make it before the threads start.
class Scratch {
 public:
  Scratch(Index slots, Index count, std::size_t item_bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void* slot(Index which) const;

 private:
  std::size_t slot_bytes_;
  void* memory_;
};

// Calls work(context, item, thread) for each item, handing items out in order as threads fall idle.
void run_items(Index items, int threads, void (*work)(const void*, Index, int),
               const void* context);

bool has_threads();

}  // namespace gengap
