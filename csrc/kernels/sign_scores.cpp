// out[i][z] += the sum of question z's levels, each with the sign that a bit of row i gives it.
// All of it is in integers, so every machine gives the same result.
#include "simd.h"

namespace gengap {
namespace {

constexpr Index kWidth = GENGAP_VECTOR_BYTES, kPlanes = 8;
// Sums of 16 bits take two levels from each plane of this many vectors, and no more.
constexpr Index kVectorsInShorts = 16;
// Each question meets this many bytes of rows while they are in L2.
constexpr Index kBlockBytes = 128 << 10;
constexpr int kQuestions = 4, kRows = kWidth == 64 ? 4 : 2, kRowsForOne = 4;

using Shorts = Vec<std::int16_t>;
using Words = Vec<std::uint16_t>;
using Ints = Vec<std::int32_t>;

// For each two bytes: the sum of the levels, which are signed, whose bit is 1.
GENGAP_INLINE Shorts chosen_levels(Shorts bits, Shorts levels) {
#if GENGAP_VECTOR_BYTES == 64 && defined(__AVX512BW__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)bits, (__m512i)levels);
#elif GENGAP_VECTOR_BYTES == 32
  return (Shorts)_mm256_maddubs_epi16((__m256i)bits, (__m256i)levels);
#else
  const Words chosen = (Words)levels & (((Words)bits << 8) - (Words)bits);
  return ((Shorts)(chosen << 8) >> 8) + ((Shorts)chosen >> 8);
#endif
}

GENGAP_INLINE Ints in_pairs(Shorts sums) {
  return ((Ints)((Vec<std::uint32_t>)sums << 16) >> 16) + ((Ints)sums >> 16);
}

template <class V>
GENGAP_INLINE V load_bytes(const void* from, Index count = kWidth) {
  V values = {};
  __builtin_memcpy(&values, from, count);
  return values;
}

class SignScoresKernel {
 public:
  SignScoresKernel(const SignScores& job, int threads)
      : job_(job),
        threads_(threads),
        bytes_(job.codes.columns.length),
        vectors_(divide_up(bytes_, kWidth)),
        questions_(job.levels.rows.length),
        rows_(job.codes.rows.length, greater(kBlockBytes / bytes_, 1), kRowsForOne),
        packed_(questions_, vectors_ * kPlanes * kWidth),
        totals_(1, questions_) {}

  void run() const {
    parallel_for(questions_, threads_, [&](Index question, int) { pack(question); });
    parallel_for(rows_.count, threads_, [&](Index block, int) {
      Index z = 0;
      for (; z + kQuestions <= questions_; z += kQuestions) scan<kRows, kQuestions>(rows_[block], z);
      for (; z < questions_; ++z) scan<kRowsForOne, 1>(rows_[block], z);
    });
  }

 private:
  // In the order in which they are read, with zeros to fill the last vector.
  void pack(Index question) const {
    const auto* levels =
        static_cast<const std::int8_t*>(job_.levels.data) + job_.levels.rows.offset(question);
    std::int8_t* to = packed_[question];
    for (Index first = 0; first < bytes_; first += kWidth) {
      for (Index plane = 0; plane < kPlanes; ++plane, to += kWidth) {
        store(to, load_bytes<Shorts>(levels + plane * bytes_ + first, lesser(kWidth, bytes_ - first)));
      }
    }
    std::int32_t total = 0;
    for (Index k = 0; k < kPlanes * bytes_; ++k) total += levels[k];
    totals_[0][question] = total;
  }

  template <int R, int Q>
  void scan(Range rows, Index question) const {
    const std::int8_t* levels[Q];
    for (int q = 0; q < Q; ++q) levels[q] = packed_[question + q];
    for (Index i = rows.first; i < rows.end(); i += R) {
      // Past the last row it repeats, and those results are dropped.
      const std::uint8_t* codes[R];
      for (int r = 0; r < R; ++r) {
        codes[r] = static_cast<const std::uint8_t*>(job_.codes.data) +
                   job_.codes.rows.offset(lesser(i + r, rows.end() - 1));
      }
      Ints sums[R][Q] = {};
      const Index whole = bytes_ / kWidth;
      for (Index v = 0; v < whole; v += kVectorsInShorts) {
        add_vectors<R, Q>(sums, codes, levels, {v, lesser(kVectorsInShorts, whole - v)}, kWidth);
      }
      if (whole < vectors_) add_vectors<R, Q>(sums, codes, levels, {whole, 1}, bytes_ % kWidth);
      for (int r = 0; r < R && i + r < rows.end(); ++r) {
        for (int q = 0; q < Q; ++q) {
          std::int32_t chosen = 0;
          for (int lane = 0; lane < kLanes<std::int32_t>; ++lane) chosen += sums[r][q][lane];
          job_.out.data[(i + r) * job_.out.row_stride + (question + q) * job_.out.column_stride] +=
              2.0 * chosen - totals_[0][question + q];
        }
      }
    }
  }

  template <int R, int Q>
  GENGAP_INLINE void add_vectors(Ints (&totals)[R][Q], const std::uint8_t* const* codes,
                                 const std::int8_t* const* levels, Range vectors,
                                 Index bytes) const {
    Shorts sums[R][Q] = {};
    const Index ahead = R * job_.codes.rows.stride[0];
    for (Index v = vectors.first; v < vectors.end(); ++v) {
      Words rest[R];
      GENGAP_UNROLL for (int r = 0; r < R; ++r) {
        rest[r] = load_bytes<Words>(codes[r] + v * kWidth, bytes);
        prefetch_far(codes[r] + v * kWidth, ahead);
      }
      _Pragma("GCC unroll 1") for (Index plane = 0; plane < kPlanes; ++plane) {
        GENGAP_UNROLL for (int r = 0; r < R; ++r) {
          const Shorts bits = (Shorts)(rest[r] & 0x0101);
          rest[r] >>= 1;
          GENGAP_UNROLL for (int q = 0; q < Q; ++q) {
            const auto own = load_bytes<Shorts>(levels[q] + (v * kPlanes + plane) * kWidth);
            sums[r][q] += chosen_levels(bits, own);
          }
        }
      }
    }
    GENGAP_UNROLL for (int r = 0; r < R; ++r) {
      GENGAP_UNROLL for (int q = 0; q < Q; ++q) totals[r][q] += in_pairs(sums[r][q]);
    }
  }

  const SignScores& job_;
  const int threads_;
  const Index bytes_, vectors_, questions_;
  const Blocks rows_;
  const Arrays<std::int8_t> packed_;
  const Arrays<std::int32_t> totals_;
};

}  // namespace

namespace GENGAP_ISA {

void sign_scores(const SignScores& job, int threads) {
  if (job.codes.columns.length) SignScoresKernel(job, threads).run();
}

}  // namespace GENGAP_ISA
}  // namespace gengap
