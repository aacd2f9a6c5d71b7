// The parts of the module distopt._core, each of which has a source file of its own.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "engine/engine.h"

namespace distopt::python {

// nanobind's own shared_ptr would take the GIL in whichever thread drops the network last.
struct PyNetwork {
  std::shared_ptr<Network> shared;
};

void bind_checks(nanobind::module_& module);
void bind_descriptions(nanobind::module_& module);
void bind_exits(nanobind::module_& module);
void bind_fingerprints(nanobind::module_& module);
void bind_gradients(nanobind::module_& module);
void bind_graphs(nanobind::module_& module);
void bind_low_rank(nanobind::module_& module);
void bind_shards(nanobind::module_& module);
void bind_updates(nanobind::module_& module);
void bind_wiring(nanobind::module_& module);

// The engine inside a `_core.Engine`.
std::shared_ptr<Engine> engine_of(nanobind::handle object);

// The request inside a `_core.Request` that has not started.
Request& request_of(nanobind::handle object);

// The same, whether or not it has started.
std::shared_ptr<Request> shared_request_of(nanobind::handle object);

}  // namespace distopt::python
