// What the kernels of the lossy reducers work on. All is float32.
#pragma once

#include <cstddef>

namespace distopt {

// A *block* of values travels as its scale, and then a byte for each value.
inline constexpr std::size_t kBlockValues = 128;
inline constexpr std::size_t kBlockBytes = sizeof(float) + kBlockValues;

// A row-major matrix, and the two factors of an approximation: left' right.
struct LowRank {
  float* matrix;
  std::size_t rows, columns, rank;
  float* left;   // rank x rows
  float* right;  // rank x columns
};

struct LossyKernels {
  // values = factor * values + residuals
  void (*feed_back)(float* values, float factor, const float* residuals, std::size_t count);
  // Leaves in `values` what the message lacks. A block that is not finite arrives as NaN.
  void (*quantise)(float* values, std::size_t blocks, std::byte* message);
  void (*add_quantised)(const std::byte* message, std::size_t blocks, float* sums);
  void (*dequantise)(const std::byte* message, std::size_t blocks, float factor, float* values);

  // matrix = factor * gradient + residual, which may be the matrix; left = right matrix'
  void (*project)(const LowRank&, const float* gradient, float factor, const float* residual);
  void (*project_back)(const LowRank&);  // right = left matrix
  void (*expand)(const LowRank&);        // matrix = left' right
  void (*deflate)(const LowRank&);       // matrix -= left' right
};

// Gram and Schmidt's, in order. A row that depends on those before it becomes zero.
void orthonormalise(float* rows, std::size_t count, std::size_t length);

}  // namespace distopt
