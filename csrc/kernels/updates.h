// The arguments of the kernels that measure gradients and update parameters.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace distopt {

// A sum is made of blocks of this many elements, which are added to the total in order.
inline constexpr std::size_t kNormBlock = 4096;

// The result is `total` plus the sum of |x|^power, in float64. For an infinite power it is the
// greatest of `total` and every |x|. A NaN among the elements gives NaN. A range that is cut at
// multiples of kNormBlock, with each result as the next `total`, gives the bits of the whole.
struct NormArgs {
  const std::byte* data;
  DType dtype;  // a 16-, 32- or 64-bit float, or a complex number made of those
  std::size_t count;
  double power = 2;  // positive
  double total = 0;
};

// Elements of float16, bfloat16, float32 or float64.
struct Floats {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;
};

// A float32 gradient that is still to be reduced: (term_0 + ... + term_n) / divisor * factor.
struct Terms {
  const std::byte* const* data = nullptr;
  int count = 0;
  float divisor = 1;
  float factor = 1;
};

// `count` neighbouring elements of one parameter, and of all that belongs to it. Each element is
// updated by itself, so a range can be cut anywhere. The arrays must not overlap.
//
// The arithmetic is float64 for a float64 parameter and float32 otherwise, and each result is
// rounded once. The copy and the average follow the parameter as it is stored.
struct UpdateRange {
  std::size_t count = 0;
  Floats gradient;  // only read; without it, only the copy and the average are written
  Floats parameter;
  // In the parameter's dtype. Adam: the first moment, the second, and for AMSGrad the second's
  // maximum. SGD: the momentum buffer, if there is momentum. The others are null.
  std::byte* state[3] = {};
  Floats copy;     // optional: becomes the new parameter
  Floats average;  // optional: moves towards the new parameter
  // For a sharded step in float32, where memory streams faster under one loop than under three.
  Terms terms;                // optional: read in place of the gradient
  std::byte* echo = nullptr;  // optional: gets the new parameter, and may be one of the terms

  // The part that starts at element `first`, of a range without terms or echo.
  UpdateRange slice(std::size_t first, std::size_t length) const;
};

struct UpdateSettings {
  double lr = 0;
  double weight_decay = 0;
  bool maximize = false;
  double gradient_scale = 1;  // applied before anything else
  double average_weight = 1;  // s += weight * (p - s); with 1, s becomes p whatever it held
};

// With the bias corrections c1 and c2:
enum class AdamMath : std::uint8_t {
  ApexAdam,    // g += wd * p;       p -= lr * (m / c1) / (sqrt(v / c2) + eps)
  ApexAdamW,   //                    p -= lr * ((m / c1) / (sqrt(v / c2) + eps) + wd * p)
  TorchAdam,   // g += wd * p;       p -= (lr / c1) * m / (sqrt(v) / sqrt(c2) + eps)
  TorchAdamW,  // p *= 1 - lr * wd;  p -= (lr / c1) * m / (sqrt(v) / sqrt(c2) + eps)
};

struct AdamSettings : UpdateSettings {
  AdamMath math = AdamMath::TorchAdam;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double step = 1;  // this update's number, from 1
  bool bias_correction = true;
};

// As in torch.optim.SGD.
struct SgdSettings : UpdateSettings {
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  bool first_step = false;  // the buffer becomes the gradient, whatever it held
};

}  // namespace distopt
