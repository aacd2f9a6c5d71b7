// What Python tells the core of the network and of shared memory.
#include "transport/wiring.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/module.h"
#include "transport/shared_memory.h"

namespace distopt::python {

void bind_wiring(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;

  nb::class_<PyNetwork>(module, "Network");
  module.def(
      "mpi_network",
      [](std::string module_path, std::size_t handle_bytes, std::uintptr_t communicator,
         std::uintptr_t byte_type, int any_source) {
        return PyNetwork{make_mpi_network(
            {std::move(module_path), handle_bytes, communicator, byte_type, any_source})};
      },
      "module_path"_a, "handle_bytes"_a, "communicator"_a, "byte_type"_a, "any_source"_a);

  nb::class_<Wiring>(module, "Wiring")
      .def(
          "__init__",
          [](Wiring* self, int rank, std::vector<int> host_of, const PyNetwork* network,
             int segment_fd, bool crowded, bool only_barriers) {
            const int neighbours = std::ranges::count(host_of, host_of.at(rank));
            new (self) Wiring{rank,
                              std::move(host_of),
                              network ? network->shared : nullptr,
                              segment_fd < 0 ? nullptr : map_shared_segment(segment_fd, neighbours),
                              crowded,
                              only_barriers};
          },
          "rank"_a, "host_of"_a, "network"_a.none(), "segment_fd"_a, "crowded"_a,
          "only_barriers"_a = false);

  module.def("shared_segment_bytes", shared_segment_bytes);
}

}  // namespace distopt::python
