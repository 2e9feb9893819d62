#include "isa.h"

#include <stdexcept>

namespace gengap {

#ifdef GENGAP_DEVELOPMENT
#define GENGAP_PROBE fma_probe
#else
#define GENGAP_PROBE nullptr
#endif

#define GENGAP_BUILD(isa)                                                                    \
  namespace isa {                                                                            \
  void layer_moments(const LayerMoments&, int);                                              \
  void factored_gram(const FactoredGram&, int);                                              \
  void example_gradients(const ExampleGradients&, int);                                      \
  void squared_gradients(const SquaredGradients&, int);                                      \
  void dense_gram(const DenseGram&, int);                                                    \
  void pair_scores(const PairScores&, int);                                                  \
  void sketch_gradients(const SketchGradients&, int);                                        \
  void sign_scores(const SignScores&, int);                                                  \
  double fma_probe(Index, int);                                                              \
  constexpr Kernels kKernels = {                                                             \
      #isa,       layer_moments, factored_gram,    example_gradients, squared_gradients,     \
      dense_gram, pair_scores,   sketch_gradients, sign_scores,       GENGAP_PROBE};         \
  }

GENGAP_BUILD(baseline)
#ifdef GENGAP_X86
GENGAP_BUILD(avx2)
GENGAP_BUILD(avx512)
#ifdef GENGAP_DEVELOPMENT
// The AVX-512 tile shapes in AVX2 instructions, so that they are tested on every processor.
GENGAP_BUILD(avx512_shapes)
#endif
#endif

const std::vector<Kernels>& runnable_kernels() {
  static const std::vector<Kernels> runnable = [] {
    std::vector<Kernels> found = {baseline::kKernels};
#ifdef GENGAP_X86
    // F16C is not asked for, as older compilers cannot. Every processor with AVX2 has it.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(avx2::kKernels);
#ifdef GENGAP_DEVELOPMENT
    found.push_back(avx512_shapes::kKernels);
#endif
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      found.push_back(avx512::kKernels);
    }
#endif
    return found;
  }();
  return runnable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels& kernels : runnable_kernels()) {
    if (name == kernels.name) return kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

}  // namespace gengap
