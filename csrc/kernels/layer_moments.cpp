// For each layer, the float64 sums of a², b² and (a - b)², in one pass over memory.
#include "simd.h"

namespace gengap {
namespace {

// Each chunk has sums of its own, added in a fixed order, so the result is the same on any thread
// count.
constexpr Index kChunk = 1 << 16;
constexpr int kWidth = kLanes<double>;
// Independent chains of additions, to hide their latency.
constexpr int kChains = 4;
constexpr Index kStep = kChains * kWidth;
constexpr Index kPageBytes = 4096;
constexpr Index kGathered = 16 * kStep;

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

using Words = Vec<std::uint32_t, kWidth>;
using Floats = Vec<float, kWidth>;

GENGAP_INLINE Words load_words(const std::uint16_t* from) {
#if defined(__AVX2__) && GENGAP_VECTOR_BYTES == 64
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return Words(_mm_cvtepu16_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector((load<std::uint16_t, kWidth>(from)), Words);
#endif
}

GENGAP_INLINE Doubles load_doubles(const Bfloat16* from) {
  return widen(Floats(load_words(&from->bits) << 16));
}

GENGAP_INLINE Doubles load_doubles(const Float16* from) {
#if defined(__F16C__) && GENGAP_VECTOR_BYTES == 64
  return widen(_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__F16C__)
  return widen(_mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  const Words bits = load_words(&from->bits), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + ((127 - 15) << 23);
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words is_subnormal = Words(magnitude < 0x0400), is_not_finite = Words(magnitude >= 0x7c00);
  return widen(Floats((normal & ~is_subnormal) | (subnormal & is_subnormal) |
                      (is_not_finite & 0x7f800000) | (bits & 0x8000) << 16));
#endif
}

template <class Visit>
void with_elements(const Flattened& tensor, const Visit& visit) {
  switch (tensor.dtype) {
    case Dtype::f64:
      return visit(static_cast<const double*>(tensor.data));
    case Dtype::f32:
      return visit(static_cast<const float*>(tensor.data));
    case Dtype::bf16:
      return visit(static_cast<const Bfloat16*>(tensor.data));
    case Dtype::f16:
      return visit(static_cast<const Float16*>(tensor.data));
  }
}

struct Moments {
  double aa, bb, dd;

  Moments operator+(const Moments& x) const { return {aa + x.aa, bb + x.bb, dd + x.dd}; }
};

// The processor's own prefetcher stops at the end of each page.
template <class T>
GENGAP_INLINE void prefetch_step(const T* values) {
  GENGAP_UNROLL for (unsigned byte = 0; byte < kStep * sizeof(T); byte += 64) {
    prefetch(values, kPageBytes + byte);
  }
}

// Two bfloat16 values to a word, which needs no shuffle. Both sides must be read this way.
struct Bfloat16InPairs {
  std::uint16_t bits;
};

GENGAP_INLINE void load_step(Doubles* to, const Bfloat16InPairs* from) {
  GENGAP_UNROLL for (int c = 0; c < kChains; c += 2) {
    Words words;
    __builtin_memcpy(&words, from + c * kWidth, sizeof words);
    to[c] = widen(Floats(words << 16));
    to[c + 1] = widen(Floats(words & 0xffff0000));
  }
}

template <class T>
GENGAP_INLINE void load_step(Doubles* to, const T* from) {
  GENGAP_UNROLL for (int c = 0; c < kChains; ++c) to[c] = load_doubles(from + c * kWidth);
}

// Adds the moments of `count` elements, a multiple of kStep.
template <bool Paired, class A, class B>
void add_moments(Moments& moments, const A* a, const B* b, Index count) {
  Doubles aa[kChains] = {}, bb[kChains] = {}, dd[kChains] = {};
  for (Index k = 0; k < count; k += kStep) {
    prefetch_step(a + k);
    if constexpr (Paired) prefetch_step(b + k);
    Doubles xs[kChains], ys[kChains];
    load_step(xs, a + k);
    if constexpr (Paired) load_step(ys, b + k);
    GENGAP_UNROLL for (int c = 0; c < kChains; ++c) {
      const Doubles x = xs[c];
      aa[c] += x * x;
      if constexpr (Paired) {
        const Doubles y = ys[c], difference = x - y;
        bb[c] += y * y;
        dd[c] += difference * difference;
      }
    }
  }
  const auto total = [](const Doubles* chains) {
    const Doubles sums = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    double sum = 0;
    for (int lane = 0; lane < kWidth; ++lane) sum += sums[lane];
    return sum;
  };
  moments = moments + Moments{total(aa), total(bb), total(dd)};
}

// Reads up to kGathered elements of any layout as scaled doubles, and pads them to whole steps.
template <class T>
void gather(double* to, const T* data, const Axes& elements, Range range, double scale) {
  Index offsets[kGathered];
  T values[kGathered];
  const Index padded = round_up(range.count, kStep);
  elements.offsets(range.first, range.count, offsets);
  for (Index k = 0; k < range.count; ++k) values[k] = data[offsets[k]];
  fill_zero(values + range.count, padded - range.count);
  for (Index k = 0; k < padded; k += kWidth) store(to + k, load_doubles(values + k) * scale);
}

void gather(double* to, const Flattened& tensor, Range range, double scale) {
  with_elements(tensor, [&](const auto* data) { gather(to, data, tensor.elements, range, scale); });
}

bool streams(const Flattened& tensor, double scale) {
  return tensor.elements.rank == 1 && tensor.elements.stride[0] == 1 && scale == 1;
}

template <bool Paired>
Moments chunk_moments(const Layer& layer, Range chunk) {
  Moments moments = {};
  Index done = 0;
  if (streams(layer.a, layer.scale_a) && (!Paired || streams(layer.b, layer.scale_b))) {
    done = chunk.count / kStep * kStep;
    const auto stream = [&](const auto* a, const auto* b) {
      add_moments<Paired>(moments, a + chunk.first, b + chunk.first, done);
    };
    const Flattened& second = Paired ? layer.b : layer.a;
    if (layer.a.dtype == Dtype::bf16 && second.dtype == Dtype::bf16) {
      using Pairs = const Bfloat16InPairs*;
      stream(static_cast<Pairs>(layer.a.data), static_cast<Pairs>(second.data));
    } else if constexpr (Paired) {
      with_elements(layer.a, [&](const auto* a) {
        with_elements(second, [&](const auto* b) { stream(a, b); });
      });
    } else {
      with_elements(layer.a, [&](const auto* a) { stream(a, a); });
    }
  }
  for (; done < chunk.count; done += kGathered) {
    const Range range = {chunk.first + done, lesser(kGathered, chunk.count - done)};
    double a[kGathered], b[kGathered];
    gather(a, layer.a, range, layer.scale_a);
    if (Paired) gather(b, layer.b, range, layer.scale_b);
    add_moments<Paired>(moments, a, Paired ? b : a, round_up(range.count, kStep));
  }
  return moments;
}

struct Chunk {
  const Layer* layer;
  Range range;
  Moments moments;
};

// Pairwise, so that the error does not grow with the size of the layer.
Moments sum_pairwise(const Chunk* chunks, Index count) {
  if (count <= 1) return count ? chunks->moments : Moments{};
  return sum_pairwise(chunks, count / 2) + sum_pairwise(chunks + count / 2, count - count / 2);
}

}  // namespace

namespace GENGAP_ISA {

void layer_moments(const LayerMoments& job, int threads) {
  Index count = 0;
  for (Index l = 0; l < job.count; ++l) count += divide_up(job.layers[l].a.elements.length, kChunk);
  const Arrays<Chunk> memory(1, count);
  Chunk* const chunks = memory[0];
  Chunk* next = chunks;
  for (const Layer* layer = job.layers; layer < job.layers + job.count; ++layer) {
    const Index length = layer->a.elements.length;
    for (Index first = 0; first < length; first += kChunk) {
      *next++ = {layer, {first, lesser(kChunk, length - first)}, {}};
    }
  }

  parallel_for(count, threads, [&](Index item, int) {
    Chunk& chunk = chunks[item];
    chunk.moments = job.paired ? chunk_moments<true>(*chunk.layer, chunk.range)
                               : chunk_moments<false>(*chunk.layer, chunk.range);
  });

  next = chunks;
  for (Index l = 0; l < job.count; ++l) {
    const Index length = divide_up(job.layers[l].a.elements.length, kChunk);
    const Moments moments = sum_pairwise(next, length);
    next += length;
    double* row = job.out.data + l * job.out.row_stride;
    row[0] += moments.aa;
    if (!job.paired) continue;
    row[job.out.column_stride] += moments.bb;
    row[2 * job.out.column_stride] += moments.dd;
  }
}

}  // namespace GENGAP_ISA
}  // namespace gengap
