// What the TensorFlow op and the XLA handler share. distopt/_core.pyi documents the names.
#include "bindings/graphs.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <optional>

#include "bindings/module.h"
#include "errors.h"

namespace nb = nanobind;

namespace distopt::graphs {
namespace {

// A call is this header, and then the name, the context and the labels, each after its length.
struct CallHeader {
  static constexpr std::int32_t kVersion = 1;   // a SavedModel may hold calls
  static constexpr std::int32_t kFailure = -1;  // a kind that only throws its context
  std::int32_t version, kind, op, root;
  double prescale, postscale;
};

nb::bytes write_call(int kind, const std::string& name, int op, double prescale, double postscale,
                     int root, const std::string& context, const std::vector<std::string>& labels) {
  std::string call;
  const auto put = [&](const auto& value) {
    call.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  const auto put_text = [&](const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    call += text;
  };
  put(CallHeader{CallHeader::kVersion, kind, op, root, prescale, postscale});
  put_text(name);
  put_text(context);
  for (const std::string& label : labels) put_text(label);
  return nb::bytes(call.data(), call.size());
}

// The engine that graphs last used. Python is asked for another only when this one has left.
class CurrentEngine {
 public:
  std::shared_ptr<Engine> known() {
    const std::lock_guard lock(mutex_);
    return owner_ == getpid() ? engine_.lock() : nullptr;
  }

  std::shared_ptr<Engine> ask_python() {
    if (!nb::is_alive()) throw Error("a graph made a collective while Python was exiting.");
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object world =
          nb::module_::import_("distopt.world.lifecycle").attr("current_world");
      const std::shared_ptr<Engine> engine = python::engine_of(world().attr("engine"));
      const std::lock_guard lock(mutex_);
      engine_ = engine;
      owner_ = getpid();
      return engine;
    } catch (const nb::python_error& error) {
      throw Error(nb::str(error.value()).c_str());
    }
  }

 private:
  std::mutex mutex_;
  std::weak_ptr<Engine> engine_;
  pid_t owner_ = 0;
} current_engine;

struct Interrupted : Error {
  Interrupted() : Error("a wait for a collective was interrupted.") {}
};

// Python acts on Ctrl-C only when the graph returns, so a long wait must notice it by itself.
// While any watch exists, SIGINT is counted on its way to Python's handler.
class CtrlCWatch {
 public:
  CtrlCWatch() {
    const std::lock_guard lock(mutex_);
    if (watches_++) return;
    struct sigaction action;
    sigaction(SIGINT, nullptr, &action);
    if (action.sa_flags & SA_SIGINFO || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || action.sa_handler == count) {
      return;
    }
    next_ = std::exchange(action.sa_handler, count);
    sigaction(SIGINT, &action, nullptr);
  }

  ~CtrlCWatch() {
    const std::lock_guard lock(mutex_);
    if (--watches_) return;
    struct sigaction action;
    sigaction(SIGINT, nullptr, &action);
    if (action.sa_handler != count) return;
    action.sa_handler = next_;
    sigaction(SIGINT, &action, nullptr);
  }

  void check() {
    const unsigned now = signals_;
    if (std::exchange(seen_, now) != now && raises_keyboard_interrupt()) throw Interrupted();
  }

 private:
  static void count(int number) {
    next_.load()(number);
    ++signals_;
  }

  // A handler of the program's own may only want to stop after this step.
  static bool raises_keyboard_interrupt() {
    if (!nb::is_alive()) return true;
    const nb::gil_scoped_acquire gil;
    const nb::module_ signal = nb::module_::import_("signal");
    return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
  }

  static inline std::mutex mutex_;
  static inline int watches_ = 0;
  static inline std::atomic<void (*)(int)> next_;
  static inline std::atomic<unsigned> signals_;
  unsigned seen_ = signals_;
};

int run_on(Engine& engine, const std::shared_ptr<Request>& request) {
  std::optional<CtrlCWatch> watch;
  engine.run(request, [&] { (watch ? *watch : watch.emplace()).check(); });
  return engine.rank();
}

}  // namespace

std::shared_ptr<Request> read_call(std::span<const std::byte> call) {
  const auto require = [](bool holds) {
    if (!holds) throw Error("this graph comes from another version of distopt; trace it again.");
  };
  const auto take = [&](std::size_t bytes) {
    require(bytes <= call.size());
    return reinterpret_cast<const char*>(std::exchange(call, call.subspan(bytes)).data());
  };
  const auto take_text = [&] {
    std::uint32_t length;
    std::memcpy(&length, take(sizeof length), sizeof length);
    return std::string(take(length), length);
  };
  CallHeader header;
  std::memcpy(&header, take(sizeof header), sizeof header);
  require(header.version == CallHeader::kVersion && header.kind >= CallHeader::kFailure &&
          header.kind <= int(Kind::Alltoall) && header.op >= 0 &&
          header.op <= int(ReduceOp::Product));

  auto request = std::make_shared<Request>();
  request->reduction = {ReduceOp(header.op), header.prescale, header.postscale};
  request->root = header.root;
  request->name = take_text();
  request->context = take_text();
  if (header.kind == CallHeader::kFailure) throw Error(request->context);
  request->kind = Kind(header.kind);
  while (!call.empty()) request->labels.push_back(take_text());
  return request;
}

int run(const std::shared_ptr<Request>& request) {
  const std::shared_ptr<Engine> known = current_engine.known();
  if (!known) return run_on(*current_engine.ask_python(), request);
  try {
    return run_on(*known, request);
  } catch (const Error&) {
    if (request->done) throw;
    // It was not even accepted: init() may have made a new world since.
    const std::shared_ptr<Engine> current = current_engine.ask_python();
    if (current == known) throw;
    return run_on(*current, request);
  }
}

Failure current_failure() {
  // Not OUT_OF_RANGE, ABORTED or UNAVAILABLE, on which training loops end an epoch or try again.
  constexpr int kCancelled = 1, kInvalid = 3, kDeadlineExceeded = 4, kFailedPrecondition = 9;
  const auto failure = [](int code, std::string type, const std::exception& error) {
    return Failure{code, type + ": " + error.what()};
  };
  try {
    throw;
  } catch (const Interrupted& error) {
    return failure(kCancelled, "DistoptError", error);
  } catch (const MismatchError& error) {
    return failure(kInvalid, "MismatchError", error);
  } catch (const StallError& error) {
    return failure(kDeadlineExceeded, "StallError", error);
  } catch (const std::invalid_argument& error) {
    return failure(kInvalid, "ValueError", error);
  } catch (const std::exception& error) {
    return failure(kFailedPrecondition, "DistoptError", error);
  }
}

}  // namespace distopt::graphs

namespace distopt::python {

void bind_graphs(nb::module_& module) {
  module.def("write_call", graphs::write_call);
  module.def("register_tensorflow_ops", graphs::register_tensorflow_ops);
  module.def("register_handler_with_tensorflow", graphs::register_handler_with_tensorflow);
  module.def("xla_handler", [] { return nb::capsule(graphs::xla_handler()); });
}

}  // namespace distopt::python
