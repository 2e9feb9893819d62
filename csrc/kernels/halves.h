// Float32 operands that hold bfloat16 values, as a bfloat16 model's factors do, are multiplied in
// pairs at twice the rate. Such products are exact in float32, so no accuracy is lost.
#pragma once

#include "packing.h"

#if defined(__AVX512F__) && __has_include(<avx512bf16intrin.h>)
#define GENGAP_HALVES
#include <cpuid.h>

namespace gengap {
namespace {

using Words = Vec<std::uint32_t>;
constexpr int kWords = kLanes<float>;

inline bool multiplies_halves() {
  // Intel's processors have the instruction too, but are not known to gain from it.
  static const bool found = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  }();
  return found;
}

GENGAP_INLINE Words load_words(const float* from) { return (Words)load(from); }

// Whether `count` rows of `depth` consecutive values, a whole number of vectors, are all bfloat16.
// Very small ones do not count, as the instruction takes a subnormal product for zero.
inline bool are_halves(const float* data, const Index* rows, Index count, Index depth) {
  constexpr std::uint32_t kSmallest = (127 - 63) << 23;
  for (Index i = 0; i < count; ++i) {
    Words faults = {};
    for (Index k = 0; k < depth; k += kWords) {
      const Words size = load_words(data + rows[i] + k) & 0x7fffffff;
      faults |= (size & 0xffff) | (Words)(size - 1 < kSmallest);
    }
    if (_mm512_test_epi32_mask((__m512i)faults, (__m512i)faults)) return false;
  }
  return true;
}

// Each word of the result holds two neighbours of the 2 x kWords values.
GENGAP_INLINE Words paired(const float* from) {
  const auto narrowed = [](const float* own) {
    return _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)(load_words(own) >> 16));
  };
  const __m256i halves[] = {narrowed(from), narrowed(from + kWords)};
  Words words;
  __builtin_memcpy(&words, halves, sizeof words);
  return words;
}

// Copies rows as pairs, to rows of `depth` / 2 words. Past the last one it repeats, up to `room`.
inline void pair_rows(float* out, const float* data, const Index* rows, Index count, Index room,
                      Index depth) {
  for (Index i = 0; i < room; ++i) {
    const float* row = data + rows[lesser(i, count - 1)];
    for (Index k = 0; k < depth; k += 2 * kWords) store(out + (i * depth + k) / 2, paired(row + k));
  }
}

// Adds the product of a strip of pairs with one panel of them to float64 sums, or starts them.
__attribute__((noinline, target("avx512bf16"))) void multiply_add_pairs(
    double* sums, Index stride, bool start, const float* strip, const float* panel, Index pairs,
    Index width) {
  Vec<float> totals[kStrip][kVectors] = {};
  _Pragma("GCC unroll 2") for (Index k = 0; k < pairs; ++k) {
    Words right[kVectors];
    GENGAP_UNROLL for (int v = 0; v < kVectors; ++v) {
      right[v] = load_words(panel + k * kPanel<float> + v * kWords);
    }
    GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
      const __m512 left = _mm512_set1_ps(strip[r * pairs + k]);
      GENGAP_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[r][v] = _mm512_dpbf16_ps(totals[r][v], (__m512bh)left, (__m512bh)right[v]);
      }
    }
  }
  Tile<float> tile;
  GENGAP_UNROLL for (int r = 0; r < kStrip; ++r) {
    GENGAP_UNROLL for (int v = 0; v < kVectors; ++v) store(tile.values[r] + v * kWords, totals[r][v]);
  }
  add_tile(sums, stride, start, tile, width);
}

}  // namespace
}  // namespace gengap
#endif
