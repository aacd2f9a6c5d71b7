// An allreduce of float32 in a byte for each value, with error feedback.
#pragma once

#include <span>

#include "collectives/collectives.h"

namespace distopt {

struct QuantisedTensor {
  const std::byte* in;
  std::byte* out;
  const std::byte* residual;  // what this sender's earlier messages lacked
  std::byte* next_residual;   // which may be the same memory
  std::size_t bytes;
};

// The senders are the hosts, or on one host the ranks. Only a host's first rank uses its residuals,
// whose mean over the senders is what the results so far lack. The op is Sum or Average.
void quantised_allreduce(Transport& transport, std::span<const QuantisedTensor> tensors,
                         const Reduction& reduction);

}  // namespace distopt
