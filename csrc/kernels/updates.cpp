#include "kernels/updates.h"

#include <initializer_list>

namespace distopt {

UpdateRange UpdateRange::slice(std::size_t first, std::size_t length) const {
  UpdateRange part = *this;
  part.count = length;
  for (Floats* array : {&part.gradient, &part.parameter, &part.copy, &part.average}) {
    if (array->data) array->data += first * size_of(array->dtype);
  }
  for (std::byte*& array : part.state) {
    if (array) array += first * size_of(parameter.dtype);
  }
  return part;
}

}  // namespace distopt
