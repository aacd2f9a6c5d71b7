// What Python tells the core of MPI and of shared memory.
#include "transport/wiring.h"

#include <nanobind/stl/string.h>

#include "bindings/module.h"
#include "transport/shared_memory.h"

namespace distopt::python {

void bind_wiring(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;

  nb::class_<MpiHandles>(module, "MpiHandles")
      .def(nb::init<std::string, std::size_t, std::uintptr_t, std::uintptr_t, int>(),
           "module_path"_a, "handle_bytes"_a, "communicator"_a, "byte_type"_a, "any_source"_a);

  nb::class_<Wiring>(module, "Wiring")
      .def(
          "__init__",
          [](Wiring* self, int rank, int size, const MpiHandles* mpi, int segment_fd,
             bool crowded) {
            new (self)
                Wiring{rank, size, mpi ? make_mpi_network(*mpi) : nullptr, segment_fd, crowded};
          },
          "rank"_a, "size"_a, "mpi"_a.none(), "segment_fd"_a, "crowded"_a);

  module.def("shared_segment_bytes", shared_segment_bytes);
}

}  // namespace distopt::python
