// Adaptive summation (Maleki et al., 2021).
#pragma once

#include <span>

#include "collectives/collectives.h"

namespace distopt {

struct AdasumTensor {
  const std::byte* in;
  std::byte* out;  // may be `in`
  std::size_t bytes;
  DType dtype;
};

void adasum(Transport& transport, std::span<const AdasumTensor> tensors,
            const Reduction& reduction);

}  // namespace distopt
