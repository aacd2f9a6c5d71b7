#pragma once

#include "kernels/lossy.h"

namespace distopt::DISTOPT_ISA {

extern const LossyKernels lossy;

}  // namespace distopt::DISTOPT_ISA
