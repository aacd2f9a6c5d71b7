#include "bindings/module.h"

namespace distopt::python {

void bind_updates(nanobind::module_&) {}

}  // namespace distopt::python
