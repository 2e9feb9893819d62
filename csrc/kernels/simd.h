// Vectors of the width being compiled for, and small helpers.
//
// All of it has internal linkage, and kernels use no standard templates: see runtime.h.
#pragma once

#include "../jobs.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define GENGAP_INLINE inline __attribute__((always_inline))
#define GENGAP_UNROLL _Pragma("GCC unroll 32")

namespace gengap {
namespace {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T>
constexpr int kLanes = GENGAP_VECTOR_BYTES / sizeof(T);

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

using Doubles = Vec<double>;

template <class T, int N = kLanes<T>>
GENGAP_INLINE Vec<T, N> load(const T* from) {
  Vec<T, N> values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

template <class T, class V>
GENGAP_INLINE void store(T* to, V values) {
  __builtin_memcpy(to, &values, sizeof values);
}

// The address may lie past the operand, so it is no pointer until the last moment.
GENGAP_INLINE void prefetch(const void* from, Index bytes_ahead) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// The same, but only as far as L2.
GENGAP_INLINE void prefetch_far(const void* from, Index bytes_ahead) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

GENGAP_INLINE Doubles widen(Vec<float, kLanes<double>> values) {
  // GCC splits the generic conversion into halves.
#if GENGAP_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, values);
#elif GENGAP_VECTOR_BYTES == 32
  return _mm256_cvtps_pd(values);
#else
  return __builtin_convertvector(values, Doubles);
#endif
}

GENGAP_INLINE Doubles load_doubles(const double* from) { return load(from); }
GENGAP_INLINE Doubles load_doubles(const float* from) {
  return widen(load<float, kLanes<double>>(from));
}

// sums[0 .. count) += values[0 .. count), for a whole number of vectors.
template <class T>
GENGAP_INLINE void add_widened(double* sums, const T* values, Index count) {
  for (Index k = 0; k < count; k += kLanes<double>) {
    store(sums + k, load(sums + k) + load_doubles(values + k));
  }
}

template <class T>
GENGAP_INLINE void fill_zero(T* values, Index count) {
  __builtin_memset(values, 0, count * sizeof(T));
}

constexpr Index lesser(Index x, Index y) { return x < y ? x : y; }
constexpr Index greater(Index x, Index y) { return x > y ? x : y; }
constexpr Index divide_up(Index x, Index y) { return (x + y - 1) / y; }
constexpr Index round_up(Index x, Index y) { return divide_up(x, y) * y; }

struct Range {
  Index first, count;
  Index end() const { return first + count; }
};

// Cuts [0, length) into near-equal blocks of about `most`, each a multiple of `unit` but the last.
struct Blocks {
  Index length, size, count;

  Blocks(Index length, Index most, Index unit = 1) : length(length) {
    size = greater(round_up(divide_up(length, greater(divide_up(length, most), 1)), unit), unit);
    count = divide_up(length, size);
  }
  Range operator[](Index block) const {
    return {block * size, lesser(size, length - block * size)};
  }
};

// Scratch memory with one array of T for each slot, which is usually a thread.
template <class T>
struct Arrays {
  Scratch scratch;

  Arrays(Index slots, Index count) : scratch(slots, count, sizeof(T)) {}
  T* operator[](Index slot) const { return static_cast<T*>(scratch.slot(slot)); }
};

// Calls work(item, thread) for each item.
template <class Work>
void parallel_for(Index items, int threads, const Work& work) {
  run_items(
      items, threads,
      [](const void* context, Index item, int thread) {
        (*static_cast<const Work*>(context))(item, thread);
      },
      &work);
}

}  // namespace
}  // namespace gengap
