// Runs the norm and update kernels over lists of tensors, on several threads. The results are those
// of one call to the kernel for each whole tensor.
#pragma once

#include <span>
#include <vector>

#include "kernels/updates.h"

namespace distopt {

std::vector<double> norm_all(std::span<const NormArgs> tensors, int threads);

// Both lists have one entry for each tensor.
void update_all(std::span<const UpdateRange> tensors, std::span<const AdamSettings> settings,
                int threads);

}  // namespace distopt
