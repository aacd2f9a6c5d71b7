// Requests over tensors that another library moves. The core only has the ranks agree on them.
#include "bindings/module.h"

namespace distopt::python {

void bind_descriptions(nanobind::module_& module) {
  module.def("mark_elsewhere", [](nanobind::handle request) {
    for (Tensor& tensor : request_of(request).tensors) tensor.elsewhere = true;
  });
}

}  // namespace distopt::python
