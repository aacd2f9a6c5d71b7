#include "bindings/module.h"

namespace distopt::python {

void bind_graphs(nanobind::module_&) {}

}  // namespace distopt::python
