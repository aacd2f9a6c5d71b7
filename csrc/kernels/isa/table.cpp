#include "kernels/isa/blend.h"
#include "kernels/isa/isa.h"
#include "kernels/isa/lossy.h"

#define DISTOPT_QUOTE(text) #text
#define DISTOPT_NAME_OF(macro) DISTOPT_QUOTE(macro)

namespace distopt::DISTOPT_ISA {

extern const Kernels table{.instruction_set = DISTOPT_NAME_OF(DISTOPT_ISA),
                           .reduce = reduce,
                           .norm = norm,
                           .checksum = checksum,
                           .adam = adam,
                           .sgd = sgd,
                           .blend_products = blend_products,
                           .blend = blend,
                           .lossy = &lossy};

}  // namespace distopt::DISTOPT_ISA
