// The files in this folder are compiled once per instruction set, into the namespace DISTOPT_ISA.
//
// They must not call inline functions from outside that namespace, those of the standard library
// included: the linker keeps one copy of each, and might keep the one that needs AVX-512.
#pragma once

#include "kernels/kernels.h"

#define DISTOPT_INLINE inline __attribute__((always_inline))
#define DISTOPT_INLINE_LAMBDA __attribute__((always_inline))

namespace distopt::DISTOPT_ISA {

void reduce(const ReduceArgs& args);
double norm(const NormArgs& args);
std::uint64_t checksum(const std::byte* data, std::size_t bytes);
void adam(const UpdateRange& range, const AdamSettings& settings);
void sgd(const UpdateRange& range, const SgdSettings& settings);

}  // namespace distopt::DISTOPT_ISA
