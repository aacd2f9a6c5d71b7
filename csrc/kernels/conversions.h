// Between the floats of a tensor and the 16-bit floats that travel in their place.
#pragma once

#include <cstddef>

#include "kernels/dtype.h"

namespace distopt {

// to[i] = factor * from[i], with the product in the wide type and one rounding to nearest even.
// What is too large for the narrow type becomes an infinity, and a NaN stays one.
struct ConvertArgs {
  DType wide;    // float32 or float64
  DType narrow;  // float16 or bfloat16
  const std::byte* from;
  std::byte* to;
  std::size_t count;
  double factor = 1;
};

struct Conversions {
  void (*narrow)(const ConvertArgs&);
  void (*widen)(const ConvertArgs&);
};

// Those of the instruction set that kernels() uses.
const Conversions& conversions();

}  // namespace distopt
