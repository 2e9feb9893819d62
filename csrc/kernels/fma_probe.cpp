// Multiply-adds with nothing else to wait for. Benchmarks time it to find the processor's peak.
#include "tile.h"

namespace gengap {
namespace GENGAP_ISA {

// Returns the number of float32 operations done.
double fma_probe(Index rounds, int threads) {
  constexpr int kChains = kStrip * kVectors;
  parallel_for(threads, threads, [&](Index, int) {
    volatile float opaque = 0.5f;
    const float factor = opaque;
    Vec<float> chains[kChains];
    GENGAP_UNROLL for (int c = 0; c < kChains; ++c) chains[c] = Vec<float>{} + opaque;
    for (Index round = 0; round < rounds; ++round) {
      GENGAP_UNROLL for (int c = 0; c < kChains; ++c) chains[c] = chains[c] * factor + factor;
    }
    GENGAP_UNROLL for (int c = 0; c < kChains; ++c) {
      for (int lane = 0; lane < kLanes<float>; ++lane) opaque = chains[c][lane];
    }
  });
  return 2.0 * kLanes<float> * kChains * static_cast<double>(rounds) * threads;
}

}  // namespace GENGAP_ISA
}  // namespace gengap
