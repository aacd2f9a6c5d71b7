// The vector kernels. Each is compiled once per instruction set, and all give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/lossy.h"
#include "kernels/updates.h"

namespace distopt {

// result = op(prescale * x_0, ..., prescale * x_n) / divisor * postscale
//
// Sources are combined in order, and 16-bit floats in float32. Integers are truncated after
// prescaling and again at the end.
struct Reduction {
  ReduceOp op = ReduceOp::Sum;
  double prescale = 1;
  double postscale = 1;
  double divisor = 1;
};

struct ReduceArgs {
  Reduction reduction;
  DType dtype;
  const std::byte* const* sources;
  int source_count;
  std::size_t count;
  std::byte* out;   // may be one of the sources
  std::byte* copy;  // a second place for the result, which may be a source too, or null
};

// The sum of weights[i] * x_i in float64, where x_i lies `stride` bytes after x_(i-1), except that
// x_own lies at `own_data`.
struct Blend {
  const std::byte* data;
  std::size_t stride;
  int own;
  const std::byte* own_data;
  const double* weights;
  DType dtype;  // a 16-, 32- or 64-bit float
  std::size_t count;
};

struct Products {
  double aa = 0, ab = 0, bb = 0;
};

struct Kernels {
  const char* instruction_set;
  void (*reduce)(const ReduceArgs&);
  double (*norm)(const NormArgs&);
  std::uint64_t (*checksum)(const std::byte* data, std::size_t bytes);
  void (*adam)(const UpdateRange&, const AdamSettings&);
  void (*sgd)(const UpdateRange&, const SgdSettings&);
  // The dot products of a, the blend of [first, middle), and b, that of [middle, last).
  Products (*blend_products)(const Blend&, int first, int middle, int last);
  // Stores the blend of [0, last). `out` may be one of the sources.
  void (*blend)(const Blend&, int last, std::byte* out);
  const LossyKernels* lossy;
};

// The kernels in use: at first, those of the widest instruction set that this processor has.
const Kernels& kernels();

// The instruction sets that this processor can run, narrowest first.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

}  // namespace distopt
