// What the TensorFlow op and the XLA handler share. distopt/_core.pyi documents the names.
#include "bindings/graphs.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "bindings/checks.h"
#include "bindings/module.h"
#include "errors.h"
#include "hash.h"

namespace nb = nanobind;

namespace distopt::graphs {
namespace {

// A call is this header, and then the members, the name, the context and the labels, each after its
// length.
struct CallHeader {
  static constexpr std::int32_t kVersion = 2;    // a SavedModel may hold calls
  static constexpr std::int32_t kFailure = -1;   // a kind that only throws its context
  static constexpr std::int32_t kQuestion = -2;  // a kind that Python answers with an integer
  static constexpr std::int32_t kRoutine = -3;   // a kind in which Python rewrites the tensors
  static constexpr std::int8_t kCountsActive = 1;
  static constexpr std::int8_t kWeighted = 2;  // `root` then counts the weighted tensors
  std::int32_t version, kind, op, root;
  double prescale, postscale;
  std::int32_t wire;
  std::int16_t over_active;
  std::int8_t flags, is_checked;
};

// As distopt/traced/checks.py packs it.
struct ProbeHeader {
  std::int64_t check, probe;
  std::uint64_t seed;
  std::int32_t operands;   // that follow this header
  std::int32_t hashed;     // the first of those, which every update compares
  std::int32_t gradients;  // the first of the call's tensors
  std::int16_t abstains;
  std::int16_t answers;  // the call's last tensor becomes whether the replica needs repair
};

constexpr std::pair<std::string_view, std::optional<DType>> kWires[] = {
    {"", std::nullopt}, {"float16", DType::Float16}, {"bfloat16", DType::BFloat16}};

nb::bytes write_call(int kind, const std::string& name, int op, double prescale, double postscale,
                     int root, const std::string& context, const std::vector<std::string>& labels,
                     const std::string& members, const std::string& wire, bool over_active,
                     bool counts_active, bool is_checked, std::optional<int> weighted) {
  std::string call;
  const auto put = [&](const auto& value) {
    call.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  const auto put_text = [&](const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    call += text;
  };
  const auto known = std::ranges::find_if(kWires, [&](auto& entry) { return entry.first == wire; });
  if (known == std::end(kWires)) throw std::invalid_argument("unknown wire type");
  const std::int8_t flags =
      counts_active * CallHeader::kCountsActive + bool(weighted) * CallHeader::kWeighted;
  put(CallHeader{CallHeader::kVersion, kind, op, weighted.value_or(root), prescale, postscale,
                 static_cast<std::int32_t>(known - kWires), over_active, flags, is_checked});
  put_text(members);
  put_text(name);
  put_text(context);
  for (const std::string& label : labels) put_text(label);
  return nb::bytes(call.data(), call.size());
}

// Gives `ask` the module distopt.traced.callbacks, and turns Python's errors into the core's.
template <class Ask>
auto ask_python(Ask ask) {
  if (!nb::is_alive()) throw Error("a graph made a collective while Python was exiting.");
  const nb::gil_scoped_acquire gil;
  try {
    return ask(nb::module_::import_("distopt.traced.callbacks"));
  } catch (const nb::python_error& error) {
    const std::string message = nb::str(error.value()).c_str();
    const nb::module_ errors = nb::module_::import_("distopt.base.errors");
    if (error.matches(errors.attr("MismatchError"))) throw MismatchError(message);
    if (error.matches(errors.attr("StallError"))) throw StallError(message);
    if (error.matches(errors.attr("PeerLostError"))) throw LostError(message);
    if (error.matches(PyExc_ValueError)) throw std::invalid_argument(message);
    throw Error(message);
  }
}

// The engines that graphs last used. Python is asked for another only when one has left.
class Engines {
 public:
  std::shared_ptr<Engine> known(const std::string& members) {
    const std::lock_guard lock(mutex_);
    const Entry& entry = entries_[members];
    return entry.owner == getpid() ? entry.engine.lock() : nullptr;
  }

  std::shared_ptr<Engine> current(const std::string& members) {
    const std::shared_ptr<Engine> engine = ask_python([&](const nb::module_& calls) {
      return python::engine_of(calls.attr("engine_of")(members));
    });
    const std::lock_guard lock(mutex_);
    entries_[members] = {engine, getpid()};
    return engine;
  }

 private:
  struct Entry {
    std::weak_ptr<Engine> engine;
    pid_t owner = 0;
  };

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
} engines;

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

// Returns the engine that ran the request.
std::shared_ptr<Engine> run_request(const std::shared_ptr<Request>& request,
                                    const std::string& members) {
  const auto run_on = [&](const std::shared_ptr<Engine>& engine) {
    std::optional<CtrlCWatch> watch;
    engine->run(request, [&] { (watch ? *watch : watch.emplace()).check(); });
    return engine;
  };
  const std::shared_ptr<Engine> known = engines.known(members);
  if (!known) return run_on(engines.current(members));
  try {
    return run_on(known);
  } catch (const Error&) {
    if (request->done) throw;
    // It was not even accepted: init() or add_process_set() may have made a new group since.
    const std::shared_ptr<Engine> current = engines.current(members);
    if (current == known) throw;
    return run_on(current);
  }
}

void require(bool holds) {
  if (!holds) throw Error("this graph comes from another version of distopt; trace it again.");
}

// Takes the last tensor out of the request.
Tensor take_scalar(Request& request, DType dtype) {
  require(!request.tensors.empty());
  const Tensor last = std::move(request.tensors.back());
  request.tensors.pop_back();
  require(last.out && last.dtype == dtype && last.shape.empty());
  return last;
}

std::int32_t& take_answer(Request& request) {
  return *reinterpret_cast<std::int32_t*>(take_scalar(request, DType::Int32).out);
}

std::string describe_weight(double weight) {
  char text[48];
  std::snprintf(text, sizeof text, ", of weight %.9g", weight);
  return text;
}

// Moves a tensor to its output, times `share`. A mean over no items may be NaN.
void scale(Tensor& tensor, double share) {
  if (!tensor.bytes()) return;
  if (share == 0) {
    std::memset(tensor.out, 0, tensor.bytes());
  } else {
    const std::size_t count = tensor.bytes() / size_of(tensor.dtype);
    kernels().reduce(
        {{ReduceOp::Sum, share}, tensor.dtype, &tensor.in, 1, count, tensor.out, nullptr});
  }
  tensor.in = tensor.out;
}

// Equal weights are the usual case. They need no scaling, and no round of their own.
std::shared_ptr<Engine> run_weighted(const Call& call) {
  Request& request = *call.request;
  const Tensor given = take_scalar(request, DType::Float32);
  const float weight = *reinterpret_cast<const float*>(given.in);
  float& mean = *reinterpret_cast<float*>(given.out) = weight;
  const std::string context = request.context;
  const Sums sums = request.sums;
  request.context += describe_weight(weight);
  request.tentative = true;
  const std::shared_ptr<Engine> engine = run_request(call.request, call.members);
  if (!request.declined) return engine;

  double totals[] = {weight, 1};
  const auto weights = std::make_shared<Request>();
  weights->kind = Kind::Allreduce;
  weights->name = "batch sizes";
  Tensor& both = weights->tensors.emplace_back();
  both.in = both.out = reinterpret_cast<std::byte*>(totals);
  both.dtype = DType::Float64;
  both.shape = {2};
  run_request(weights, call.members);
  mean = totals[0] / totals[1];

  const auto again = std::make_shared<Request>();
  again->kind = request.kind;
  again->name = request.name;
  again->tensors = request.tensors;
  again->reduction = request.reduction;
  again->over_active = request.over_active;
  again->wire = request.wire;
  again->labels = request.labels;
  again->context = context;
  again->sums = sums;
  const double share = totals[0] ? weight * totals[1] / totals[0] : 0;
  for (int i = 0; i < *call.weighted; ++i) scale(again->tensors.at(i), share);
  run_request(again, call.members);
  request.sums = again->sums;
  request.joined = again->joined;
  return engine;
}

// For each tensor its bytes, dtype and shape. Python must not keep them.
template <class Byte = const std::uint8_t>
nb::list views_of(int count, const Watched& tensor_at) {
  using Bytes = nb::ndarray<nb::numpy, Byte, nb::ndim<1>>;
  static std::byte nothing;
  nb::list views;
  for (int i = 0; i < count; ++i) {
    const Tensor tensor = tensor_at(i);
    Bytes bytes(tensor.in ? const_cast<std::byte*>(tensor.in) : &nothing, {tensor.bytes()});
    views.append(
        nb::make_tuple(bytes.cast(nb::rv_policy::reference), name_of(tensor.dtype), tensor.shape));
  }
  return views;
}

void run_routine(const Request& request) {
  for (const Tensor& tensor : request.tensors) {
    if (tensor.in != tensor.out && tensor.bytes())
      copy_bytes(tensor.out, tensor.in, tensor.bytes());
  }
  ask_python([&](const nb::module_& calls) {
    const auto result = [&](int i) {
      Tensor tensor = request.tensors[i];
      tensor.in = tensor.out;
      return tensor;
    };
    calls.attr("run_routine")(request.name, views_of<std::uint8_t>(request.tensors.size(), result));
  });
}

std::shared_ptr<Engine> run_collective(const Call& call) {
  Request& request = *call.request;
  std::int32_t* const active = call.counts_active ? &take_answer(request) : nullptr;
  const std::shared_ptr<Engine> engine =
      call.weighted ? run_weighted(call) : run_request(call.request, call.members);
  if (active) *active = engine->size() - request.joined;
  return engine;
}

std::shared_ptr<Engine> run_checked(const Call& call, const Watched& watched) {
  Request& request = *call.request;
  require(bool(watched));
  const Tensor described = watched(0);
  ProbeHeader probe;
  require(described.bytes() == sizeof probe);
  std::memcpy(&probe, described.in, sizeof probe);
  const auto operand = [&](int i) { return watched(1 + i); };
  std::int32_t unasked;
  std::int32_t& needs_repair = probe.answers ? take_answer(request) : unasked;

  Hash hash;
  hash.add(probe.seed);
  for (int i = 0; i < probe.hashed; ++i) {
    const Tensor tensor = operand(i);
    hash.add(kernels().checksum(tensor.in, tensor.bytes()));
  }
  request.sums = checks::sums_of(probe.check, hash.value(), probe.abstains);
  if (checks::is_due(request.sums)) {
    ask_python([&](const nb::module_& calls) {
      const auto sent = [&](int i) { return request.tensors.at(i); };
      calls.attr("sample")(probe.probe, views_of(probe.gradients, sent));
    });
  }
  const std::shared_ptr<Engine> engine = run_collective(call);
  needs_repair = checks::needs_look(request.sums, engine->size() - request.joined) &&
                 ask_python([&](const nb::module_& calls) {
                   const nb::list views = views_of(probe.operands, operand);
                   return nb::cast<bool>(calls.attr("look")(probe.probe, views));
                 });
  return engine;
}

}  // namespace

Call read_call(std::span<const std::byte> bytes) {
  const auto take = [&](std::size_t count) {
    require(count <= bytes.size());
    return reinterpret_cast<const char*>(std::exchange(bytes, bytes.subspan(count)).data());
  };
  const auto take_text = [&] {
    std::uint32_t length;
    std::memcpy(&length, take(sizeof length), sizeof length);
    return std::string(take(length), length);
  };
  CallHeader header;
  std::memcpy(&header, take(sizeof header), sizeof header);
  require(header.version == CallHeader::kVersion && header.kind >= CallHeader::kRoutine &&
          header.kind <= int(Kind::Alltoall) && header.op >= 0 &&
          header.op <= int(ReduceOp::Adasum) && header.wire >= 0 &&
          header.wire < std::ssize(kWires));

  Call call{std::make_shared<Request>(),
            take_text(),
            (header.flags & CallHeader::kCountsActive) != 0,
            header.kind == CallHeader::kQuestion,
            header.is_checked != 0,
            std::nullopt,
            header.kind == CallHeader::kRoutine};
  if (header.flags & CallHeader::kWeighted) call.weighted = std::exchange(header.root, 0);
  Request& request = *call.request;
  request.reduction = {ReduceOp(header.op), header.prescale, header.postscale};
  request.root = header.root;
  request.wire = kWires[header.wire].second;
  request.over_active = header.over_active;
  request.name = take_text();
  request.context = take_text();
  if (header.kind == CallHeader::kFailure) throw Error(request.context);
  if (header.kind >= 0) request.kind = Kind(header.kind);
  while (!bytes.empty()) request.labels.push_back(take_text());
  return call;
}

int run(const Call& call, const Watched& watched) {
  Request& request = *call.request;
  if (call.is_routine) return run_routine(request), 0;
  if (call.is_question) {
    take_answer(request) = ask_python([&](const nb::module_& calls) {
      return nb::cast<std::int32_t>(calls.attr("answer")(request.name, request.root));
    });
    return 0;
  }
  return (call.is_checked ? run_checked(call, watched) : run_collective(call))->rank();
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
    return failure(kFailedPrecondition, "MismatchError", error);
  } catch (const StallError& error) {
    return failure(kDeadlineExceeded, "StallError", error);
  } catch (const LostError& error) {
    return failure(kFailedPrecondition, "PeerLostError", error);
  } catch (const std::invalid_argument& error) {
    return failure(kInvalid, "ValueError", error);
  } catch (const std::exception& error) {
    return failure(kFailedPrecondition, "DistoptError", error);
  }
}

}  // namespace distopt::graphs

namespace distopt::python {

void bind_graphs(nb::module_& module) {
  bind_checks(module);
  module.def("describe_weight", graphs::describe_weight);
  module.def("write_call", graphs::write_call);
  module.def("register_tensorflow_ops", graphs::register_tensorflow_ops);
  module.def("register_handler_with_tensorflow", graphs::register_handler_with_tensorflow);
  module.def("xla_handler", [] { return nb::capsule(graphs::xla_handler()); });
}

}  // namespace distopt::python
