// The builds of the kernels, and which of them this processor can run.
#pragma once

#include <string>
#include <vector>

#include "jobs.h"

namespace gengap {

struct Kernels {
  const char* name;
  void (*layer_moments)(const LayerMoments&, int threads);
  void (*factored_gram)(const FactoredGram&, int threads);
  void (*example_gradients)(const ExampleGradients&, int threads);
  void (*squared_gradients)(const SquaredGradients&, int threads);
  void (*dense_gram)(const DenseGram&, int threads);
  void (*pair_scores)(const PairScores&, int threads);
  void (*sketch_gradients)(const SketchGradients&, int threads);
  void (*sign_scores)(const SignScores&, int threads);
  double (*fma_probe)(Index rounds, int threads);
};

const std::vector<Kernels>& runnable_kernels();

// Throws std::invalid_argument for a build that is unknown or that this processor cannot run.
const Kernels& kernels_named(const std::string& name);

}  // namespace gengap
