// Requests over tensors that another library moves. The core only has the ranks agree on them.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "bindings/gil.h"
#include "bindings/module.h"
#include "bindings/tensors.h"

namespace distopt::python {
namespace {

using namespace nb::literals;

void describe(nb::handle request, nb::list sources, bool apart) {
  std::vector<Tensor> tensors;
  tensors.reserve(sources.size());
  for (std::size_t position = 0; position < sources.size(); ++position) {
    const nb::object source = sources[position];
    if (!source.is_none()) tensors.emplace_back(view_anywhere(source)).position = position;
  }
  if (apart) check_outputs_apart(tensors);
  for (Tensor& tensor : tensors) {
    tensor.in = tensor.out = nullptr;
    tensor.axis_order.clear();
    tensor.external = true;
  }
  request_of(request).tensors = std::move(tensors);
}

// The engine's driver puts tickets here without the GIL, and a Python thread takes them.
class Completions {
 public:
  void expect(nb::handle request, std::int64_t ticket) {
    request_of(request).on_done = [queue = queue_, ticket] { queue->put(ticket); };
  }

  void put(std::int64_t ticket) { queue_->put(ticket); }

  std::optional<std::int64_t> take(std::optional<double> seconds) {
    std::unique_lock lock(queue_->mutex);
    const auto has_one = [this] { return !queue_->tickets.empty(); };
    if (!seconds) {
      queue_->arrived.wait(lock, has_one);
    } else if (!queue_->arrived.wait_for(lock, Seconds(*seconds), has_one)) {
      return std::nullopt;
    }
    const std::int64_t ticket = queue_->tickets.front();
    queue_->tickets.pop_front();
    return ticket;
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable arrived;
    std::deque<std::int64_t> tickets;

    void put(std::int64_t ticket) {
      const std::lock_guard lock(mutex);
      tickets.push_back(ticket);
      arrived.notify_one();
    }
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

void set_dlpack_device(nb::capsule capsule, std::int32_t number) {
  static_cast<nb::dlpack::dltensor*>(capsule.data("dltensor"))->device.device_id = number;
}

struct Stopwatch {
  Clock::time_point start = Clock::now();
};

void watch_external(nb::handle engine_object, nb::handle request_object, const Stopwatch& waited) {
  const std::shared_ptr<Engine> engine = engine_of(engine_object);
  const std::shared_ptr<Request> request = shared_request_of(request_object);
  const WithoutGil release;
  engine->watch_external(*request, waited.start);
}

}  // namespace

void bind_descriptions(nb::module_& module) {
  module.def("describe", describe);
  module.def("follow_up", [](nb::handle request) { request_of(request).follows_up = true; });
  module.def("set_dlpack_device", set_dlpack_device);
  module.def("watch_external", watch_external);
  module.def(
      "give_up",
      [](nb::handle engine, std::string reason, bool interrupted) {
        engine_of(engine)->give_up(std::move(reason), interrupted);
      },
      nb::arg("engine"), nb::arg("reason"), nb::arg("interrupted") = false);
  nb::class_<Stopwatch>(module, "Stopwatch").def(nb::init<>());
  nb::class_<Completions>(module, "Completions")
      .def(nb::init<>())
      .def("expect", &Completions::expect)
      .def("put", &Completions::put)
      .def("take", &Completions::take, "seconds"_a.none(), nb::call_guard<WithoutGil>());
}

}  // namespace distopt::python
