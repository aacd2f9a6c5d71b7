// The module distopt._core. distopt/_core.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "bindings/gil.h"
#include "bindings/module.h"
#include "bindings/tensors.h"
#include "engine/engine.h"
#include "errors.h"
#include "transport/wiring.h"

namespace distopt::python {
namespace {

using namespace nb::literals;

ReduceOp op_numbered(int op) {
  if (op < 0 || op > int(ReduceOp::Adasum)) throw std::invalid_argument("unknown op");
  return ReduceOp(op);
}

// A request, with the Python objects whose memory it points to.
struct PyRequest {
  std::shared_ptr<Request> request = std::make_shared<Request>();
  nb::object inputs, outputs;
  bool started = false;
  bool finished = false;

  PyRequest(int kind, nb::list sources, std::optional<nb::list> targets, std::string name, int op,
            double prescale, double postscale, int root)
      : inputs(nb::tuple(sources)) {
    if (kind < 0 || kind > int(Kind::Barrier)) throw std::invalid_argument("unknown kind");
    request->kind = Kind(kind);
    request->name = std::move(name);
    request->reduction = {op_numbered(op), prescale, postscale};
    request->root = root;

    const bool writes = request->kind == Kind::Allreduce || request->kind == Kind::Broadcast;
    if (targets) outputs = nb::tuple(*targets);
    request->tensors.reserve(sources.size());
    for (std::size_t position = 0; position < sources.size(); ++position) {
      const nb::object source = sources[position];
      if (source.is_none()) continue;
      Tensor& tensor = request->tensors.emplace_back(view_of(source, writes && !targets));
      tensor.position = position;
      if (!writes && !tensor.axis_order.empty()) throw NeedsCopy("the tensor is not row-major");
      if (targets) tensor.out = output_for(tensor, outputs[position]);
    }
    // Overlapping tensors would be reduced twice. A broadcast only writes the same values twice.
    if (request->kind == Kind::Allreduce && !targets) check_outputs_apart(request->tensors);
  }

  ~PyRequest() {
    if (started && !finished) {  // the engine may still use the memory
      inputs.release();
      outputs.release();
    }
  }

  static std::byte* output_for(const Tensor& input, nb::handle target) {
    const Tensor output = view_of(target, true);
    if (output.dtype != input.dtype || output.shape != input.shape ||
        output.axis_order != input.axis_order) {
      throw std::invalid_argument("an output differs from its input in dtype, shape or layout");
    }
    return output.out;
  }

  void start() {
    if (std::exchange(started, true)) throw std::logic_error("a request runs only once");
  }

  std::optional<std::string> wire() const {
    if (!request->wire) return std::nullopt;
    return name_of(*request->wire);
  }

  void set_wire(const std::optional<std::string>& name) {
    if (started) throw std::logic_error("the request has started");
    if (!name) return request->wire.reset();
    if (name != "float16" && name != "bfloat16") throw std::invalid_argument("unknown wire type");
    request->wire = name == "float16" ? DType::Float16 : DType::BFloat16;
  }

  nb::list results() const {
    nb::list list;
    for (const Rows& rows : request->results) {
      const nb::capsule owner(new std::shared_ptr(rows.data), [](void* data) noexcept {
        delete static_cast<std::shared_ptr<std::byte>*>(data);
      });
      const nb::ndarray<nb::numpy, std::uint8_t> bytes(rows.data.get(), {rows.bytes}, owner);
      list.append(nb::make_tuple(bytes, rows.counts));
    }
    return list;
  }
};

// Python runs signal handlers on its main thread only.
void check_signals() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

class PyEngine {
 public:
  PyEngine(const Wiring& wiring, std::vector<std::string> hosts, const Limits& limits)
      : engine_(std::make_shared<Engine>(make_transport(wiring), wiring.network, std::move(hosts),
                                         limits)) {}

  ~PyEngine() {
    // A forked child has no progress thread to stop, and must not speak for its parent.
    if (getpid() != owner_) new std::shared_ptr(engine_);
  }

  Engine& engine() { return *engine_; }
  std::shared_ptr<Engine> shared() { return engine_; }

  void submit(PyRequest& call) {
    call.start();
    call.finished = true;  // unless it is accepted
    engine_->submit(call.request);
    call.finished = false;
  }

  void run(PyRequest& call) {
    call.start();
    call.finished = true;  // by the time that anyone can drop it
    const WithoutGil release;
    engine_->run(call.request, check_signals);
  }

  void wait(PyRequest& call) {
    if (!call.started) throw std::logic_error("the request was not submitted");
    const WithoutGil release;
    try {
      engine_->wait(*call.request, check_signals);
    } catch (const std::exception&) {
      call.finished = engine_->poll(*call.request);  // not if a signal handler was refused the wait
      throw;
    }
    call.finished = true;
  }

  // For small tensors, building a PyRequest takes longer than the collective.
  bool allreduce(nb::handle source, nb::handle target, std::string name, int op,
                 nb::handle prescale, nb::handle postscale) {
    if (!PyFloat_CheckExact(prescale.ptr()) || !PyFloat_CheckExact(postscale.ptr())) return false;
    auto request = std::make_shared<Request>();
    request->kind = Kind::Allreduce;
    request->name = std::move(name);
    request->reduction = {op_numbered(op), nb::cast<double>(prescale), nb::cast<double>(postscale)};
    try {
      const bool in_place = source.is(target);
      Tensor& tensor = request->tensors.emplace_back(view_of(source, in_place));
      if (!tensor.axis_order.empty()) return false;
      if (!in_place) tensor.out = PyRequest::output_for(tensor, target);
    } catch (const std::exception&) {
      return false;  // the long way converts the tensor, or explains why it cannot
    }
    const WithoutGil release;
    engine_->run(std::move(request), check_signals);
    return true;
  }

 private:
  std::shared_ptr<Engine> engine_;
  pid_t owner_ = getpid();
};

// The classes of distopt.base.errors.
struct ErrorTypes {
  nb::handle failure = PyExc_RuntimeError, mismatch = failure, stall = failure, loss = failure;
} error_types;

void translate(const std::exception_ptr& exception, void*) {
  const auto raise = [](nb::handle type, const Error& error) {
    const char* text = error.what();
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(text, std::strlen(text), "replace"));
    PyErr_SetObject(type.ptr(), message.ptr());
  };
  try {
    std::rethrow_exception(exception);
  } catch (const MismatchError& error) {
    raise(error_types.mismatch, error);
  } catch (const StallError& error) {
    raise(error_types.stall, error);
  } catch (const LostError& error) {
    raise(error_types.loss, error);
  } catch (const Error& error) {
    raise(error_types.failure, error);
  }
}

template <auto kMember>
void add_field(nb::class_<PyRequest>& cls, const char* name) {
  using Field = std::remove_reference_t<decltype(std::declval<Request>().*kMember)>;
  cls.def_prop_rw(
      name, [](const PyRequest& self) { return (*self.request).*kMember; },
      [](PyRequest& self, Field value) {
        if (self.started) throw std::logic_error("the request has started");
        (*self.request).*kMember = std::move(value);
      });
}

void bind_request(nb::module_& module) {
  nb::class_<PyRequest> cls(module, "Request");
  cls.def(nb::init<int, nb::list, std::optional<nb::list>, std::string, int, double, double, int>(),
          "kind"_a, "inputs"_a, "outputs"_a.none(), "name"_a, "op"_a = int(ReduceOp::Sum),
          "prescale"_a = 1.0, "postscale"_a = 1.0, "root"_a = 0);
  cls.def("results", &PyRequest::results);
  add_field<&Request::splits>(cls, "splits");
  add_field<&Request::context>(cls, "context");
  add_field<&Request::labels>(cls, "labels");
  add_field<&Request::sums>(cls, "sums");
  add_field<&Request::weighted>(cls, "weighted");
  add_field<&Request::quantised>(cls, "quantised");
  add_field<&Request::tentative>(cls, "tentative");
  add_field<&Request::yields>(cls, "yields");
  add_field<&Request::over_active>(cls, "over_active");
  cls.def_prop_rw("wire", &PyRequest::wire, &PyRequest::set_wire, nb::for_setter(nb::arg().none()));
  add_field<&Request::joins>(cls, "joins");
  cls.def_prop_ro("last_to_join", [](const PyRequest& self) { return self.request->last_to_join; });
  cls.def_prop_ro("joined", [](const PyRequest& self) { return self.request->joined; });
  cls.def_prop_ro("turn", [](const PyRequest& self) { return self.request->turn; });
  cls.def_prop_ro("declined", [](const PyRequest& self) { return self.request->declined; });
}

void bind_engine(nb::module_& module) {
  nb::class_<Limits>(module, "Limits")
      .def(
          "__init__",
          [](Limits* self, double warning, std::optional<double> timeout, bool print_warnings,
             bool idle_ranks_answer, std::optional<double> silence, std::optional<double> drop) {
            new (self) Limits;
            self->warning = Seconds(warning);
            if (timeout) self->timeout = Seconds(*timeout);
            if (silence) self->silence = Seconds(*silence);
            self->print_warnings = print_warnings;
            self->idle_ranks_answer = idle_ranks_answer;
            if (drop) self->drop = Seconds(*drop);
          },
          "warning"_a, "timeout"_a.none(), "print_warnings"_a, "idle_ranks_answer"_a,
          "silence"_a = nb::none(), "drop"_a = nb::none())
      .def_prop_ro("silence", [](const Limits& self) { return self.silence.count(); });

  nb::class_<PyEngine>(module, "Engine")
      .def(nb::init<const Wiring&, std::vector<std::string>, const Limits&>(), "wiring"_a,
           "hosts"_a, "limits"_a)
      .def("submit", &PyEngine::submit)
      .def("run", &PyEngine::run)
      .def("wait", &PyEngine::wait)
      .def("allreduce", &PyEngine::allreduce)
      .def("poll",
           [](PyEngine& self, PyRequest& call) { return self.engine().poll(*call.request); })
      .def(
          "belong_to",
          [](PyEngine& self, PyEngine& world, int process_set, std::vector<int> ranks) {
            self.engine().belong_to(world.engine(), process_set, std::move(ranks));
          },
          nb::call_guard<WithoutGil>())
      .def("start_timeline",
           [](PyEngine& self, const nb::bytes& path, bool mark_cycles) {
             self.engine().start_timeline({path.c_str(), path.size()}, mark_cycles);
           })
      .def("stop_timeline", [](PyEngine& self) { self.engine().stop_timeline(); })
      .def("end_generation", [](PyEngine& self) { self.engine().end_generation(); })
      .def_prop_ro("has_lost_a_rank",
                   [](PyEngine& self) { return self.engine().has_lost_a_rank(); })
      .def_prop_ro("is_sender", [](PyEngine& self) { return self.engine().is_sender(); })
      .def("leave", [](PyEngine& self) { self.engine().leave(); })
      .def(
          "wait_until_closed",
          [](PyEngine& self) { self.engine().wait_until_closed(check_signals); },
          nb::call_guard<WithoutGil>())
      .def_prop_ro("closed", [](PyEngine& self) { return self.engine().closed(); })
      .def("withdraw", [](PyEngine& self) { return self.engine().withdraw(); })
      .def_prop_ro("interrupted", [](PyEngine& self) { return self.engine().interrupted(); })
      .def_prop_ro("broken", [](PyEngine& self) { return self.engine().broken(); });
}

}  // namespace

std::shared_ptr<Engine> engine_of(nb::handle object) {
  return nb::cast<PyEngine&>(object).shared();
}

Request& request_of(nb::handle object) {
  PyRequest& call = nb::cast<PyRequest&>(object);
  if (call.started) throw std::logic_error("the request has started");
  return *call.request;
}

std::shared_ptr<Request> shared_request_of(nb::handle object) {
  return nb::cast<PyRequest&>(object).request;
}

NB_MODULE(_core, module) {
  // Requests that were never awaited, and engines in forked children, are kept on purpose.
  nb::set_leak_warnings(false);
  nb::exception<NeedsCopy>(module, "NeedsCopy", PyExc_ValueError);
  nb::register_exception_translator(translate);
  module.def("set_error_types", [](nb::handle failure, nb::handle mismatch, nb::handle stall,
                                   nb::handle loss) {
    error_types = {failure.inc_ref(), mismatch.inc_ref(), stall.inc_ref(), loss.inc_ref()};
  });
  bind_request(module);
  bind_wiring(module);
  bind_engine(module);
  bind_descriptions(module);
  bind_exits(module);
  bind_fingerprints(module);
  bind_gradients(module);
  bind_graphs(module);
  bind_updates(module);
  bind_low_rank(module);
  bind_shards(module);
  module.def("instruction_sets", instruction_sets);
  module.def("use_instruction_set", use_instruction_set);
}

}  // namespace distopt::python
