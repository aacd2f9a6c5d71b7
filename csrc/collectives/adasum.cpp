#include "collectives/adasum.h"

#include "errors.h"

namespace distopt {

void adasum(Transport&, std::span<const AdasumTensor>, const Reduction&) {
  throw Error("op=Adasum is not available; pass op=Average or op=Sum");
}

}  // namespace distopt
