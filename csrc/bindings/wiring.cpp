// What Python tells the core of the network and of shared memory.
#include "transport/wiring.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/gil.h"
#include "bindings/module.h"
#include "transport/shared_memory.h"
#include "transport/zeromq_mesh.h"

namespace distopt::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

struct PyMesh {
  std::shared_ptr<zeromq::Mesh> shared;
};

struct PyChannel : PyNetwork {
  zeromq::Channel& channel() const { return static_cast<zeromq::Channel&>(*shared); }
};

using PyOptions = std::vector<std::pair<int, nb::bytes>>;

std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

zeromq::Options options_of(const PyOptions& given) {
  zeromq::Options options;
  for (const auto& [option, value] : given) options.emplace_back(option, string_of(value));
  return options;
}

void bind_mesh(nb::module_& module) {
  nb::class_<PyChannel, PyNetwork>(module, "Channel")
      .def("post", [](const PyChannel& self, const nb::bytes& bytes, int peer,
                      int tag) { self.channel().post(string_of(bytes), peer, tag); })
      .def("take",
           [](const PyChannel& self, int peer, int tag, double seconds) -> nb::object {
             std::optional<std::string> bytes;
             {
               const WithoutGil release;
               bytes = self.channel().take(peer, tag, Seconds(seconds));
             }
             return bytes ? nb::object(nb::bytes(bytes->data(), bytes->size())) : nb::none();
           })
      .def("drop_messages", [](const PyChannel& self) { self.channel().drop_messages(); });

  nb::class_<PyMesh>(module, "Mesh")
      .def(
          "__init__",
          [](PyMesh* self, std::string module_path, int rank, int size, std::string address,
             const PyOptions& listening, const PyOptions& connecting, const nb::bytes& credential) {
            new (self) PyMesh{zeromq::make_mesh({std::move(module_path), rank, size,
                                                 std::move(address), options_of(listening),
                                                 options_of(connecting), string_of(credential)})};
          })
      .def_prop_ro("address", [](const PyMesh& self) { return self.shared->address(); })
      .def("meet",
           [](const PyMesh& self, std::vector<std::string> addresses) {
             self.shared->meet(std::move(addresses));
           })
      .def("lose", [](const PyMesh& self, int rank) { self.shared->lose(rank); })
      .def(
          "close", [](const PyMesh& self) { self.shared->close(); }, nb::call_guard<WithoutGil>())
      .def("channel", [](const PyMesh& self, std::uint64_t id, std::vector<int> ranks) {
        return PyChannel{{self.shared->channel(id, std::move(ranks))}};
      });
}

}  // namespace

void bind_wiring(nanobind::module_& module) {
  nb::class_<PyNetwork>(module, "Network")
      .def("lost", [](const PyNetwork& self) { return self.shared->lost(); })
      .def(
          "finish", [](const PyNetwork& self, bool together) { self.shared->finish(together); },
          nb::call_guard<WithoutGil>());
  bind_mesh(module);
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
