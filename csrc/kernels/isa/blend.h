#pragma once

#include "kernels/kernels.h"

namespace distopt::DISTOPT_ISA {

Products blend_products(const Blend& args, int first, int middle, int last);
void blend(const Blend& args, int last, std::byte* out);

}  // namespace distopt::DISTOPT_ISA
