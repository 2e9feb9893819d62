// The kernels' arguments, already checked. gengap_fast/kernels/reference.py defines the results.
#pragma once

#include "runtime.h"

namespace gengap {

enum class Dtype { f64, f32, bf16, f16 };

struct Matrix {
  void* data;
  Axes rows, columns;
};

// One matrix of positions x features for each example.
struct Factor {
  void* data;
  Axes examples, positions, features;
};

// A float64 matrix that a kernel adds to.
struct Sums {
  double* data;
  Index row_stride, column_stride;
};

struct Flattened {
  const void* data;
  Dtype dtype;
  Axes elements;
};

struct Layer {
  Flattened a, b;
  double scale_a, scale_b;
};

struct LayerMoments {
  const Layer* layers;
  Index count;
  bool paired;
  Sums out;
};

struct FactoredGram {
  Dtype dtype;
  Factor left_a, left_s, right_a, right_s;
  double bias;
  bool upper;
  Sums out;
};

struct ExampleGradients {
  Dtype dtype;
  Factor a, s;
  Factor out;  // its "positions" are the features of a
};

struct SquaredGradients {
  Dtype dtype;
  Factor a, s;
  Sums out;  // features of a x features of s
};

struct SketchGradients {
  Dtype dtype;
  Factor a, s;
  Matrix scales;  // features of a x features of s, with consecutive columns
  Index first;    // the number of the first element
  Matrix out;     // examples x buckets, with consecutive columns
};

struct SignScores {
  Matrix codes, levels;  // unsigned and signed bytes, with consecutive columns
  Sums out;
};

struct DenseGram {
  Dtype dtype;
  Matrix left, right;
  bool upper;
  Sums out;
};

struct PairScores {
  Dtype dtype;
  Matrix left_a, left_s, right_a, right_s;
  Matrix weights;  // features of s x features of a
  Sums out;
};

}  // namespace gengap
