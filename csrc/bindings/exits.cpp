// What ends a job without Python, whose main thread may be stuck or hold the GIL for good.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "bindings/gil.h"
#include "bindings/module.h"
#include "errors.h"

namespace distopt::python {
namespace {

namespace nb = nanobind;
using namespace std::chrono_literals;

// An abort makes a launcher drop the output that it has not read yet.
void await_output() {
  const auto is_unread = [](int descriptor) {
    struct stat file;
    int bytes = 0;
    return !fstat(descriptor, &file) && S_ISFIFO(file.st_mode) &&
           !ioctl(descriptor, FIONREAD, &bytes) && bytes > 0;
  };
  const Clock::time_point end = Clock::now() + 2s;
  while ((is_unread(STDOUT_FILENO) || is_unread(STDERR_FILENO)) && Clock::now() < end) {
    std::this_thread::sleep_for(1ms);
  }
}

// Signals belong to the program's own threads.
void block_signals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

struct Abort {
  std::shared_ptr<Network> network;
  bool by_signal;  // before MPI has reached it, MPICH's launcher ends the others only for that
  std::string announcement;
  int lifeline;

  void untie() const { dprintf(lifeline, "\n"); }

  [[noreturn]] void operator()(int status) const {
    untie();
    std::fputs(announcement.c_str(), stderr);
    await_output();
    if (network) {
      std::thread(&Network::abort, network, status).detach();
      std::this_thread::sleep_for(5s);  // MPI_Abort can hang, as beside MPI_Finalize
    }
    if (by_signal) raise(SIGKILL);
    std::_Exit(status);
  }
};

class Alarm {
 public:
  Alarm(std::string awaited, const Limits& limits, std::string setting, Abort abort)
      : thread_(std::make_unique<std::jthread>([=](std::stop_token stop) {
          block_signals();
          if (runs_out(awaited, limits, setting, stop)) abort(1);
        })) {}

  ~Alarm() { stop(); }

  // From now on it outlasts Python.
  void release() { void(thread_.release()); }

  // A forked child has no thread to stop.
  void stop() { getpid() == owner_ ? thread_.reset() : void(thread_.release()); }

 private:
  static bool runs_out(const std::string& awaited, const Limits& limits, const std::string& setting,
                       std::stop_token stop) {
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    const Seconds deadline = limits.timeout.value_or(Seconds::max());
    const std::string remedy = " Giving up; to wait on, raise " + setting + ".";
    for (Seconds waited{0}; waited < deadline;) {
      const Seconds next = std::min(waited + limits.warning, deadline);
      stopped.wait_for(lock, stop, next - waited, [] { return false; });
      if (stop.stop_requested()) return false;
      waited = next;
      if (!limits.print_warnings && waited < deadline) continue;
      std::fprintf(stderr, "distopt: this rank has waited %g s for %s.%s\n", waited.count(),
                   awaited.c_str(), waited < deadline ? "" : remedy.c_str());
    }
    return true;
  }

  std::unique_ptr<std::jthread> thread_;
  pid_t owner_ = getpid();
};

// A launcher kills the job as soon as one rank dies of SIGTERM, though another may have a handler
// that saves. Python does not know of the handler here, so programs and frameworks still find the
// default, and simply replace it. A process has one SigtermDelay at most.
class SigtermDelay {
 public:
  SigtermDelay(nb::handle engine, double grace, Abort abort) {
    struct sigaction action;
    sigaction(SIGTERM, nullptr, &action);
    if (action.sa_handler != SIG_DFL) return;
    owner_ = getpid();
    sem_init(&arrived_, 0, 0);
    std::thread(watch, engine_of(engine), Seconds(grace), std::move(abort)).detach();
    action.sa_handler = notice;
    action.sa_flags = SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
  }

  void stop() { is_stopped_ = true; }

 private:
  static void notice(int) { getpid() == owner_ ? void(sem_post(&arrived_)) : die(); }

  static void die() {
    signal(SIGTERM, SIG_DFL);
    kill(getpid(), SIGTERM);
  }

  static void watch(std::shared_ptr<Engine> engine, Seconds grace, const Abort& abort) {
    block_signals();
    while (sem_wait(&arrived_)) continue;
    const Clock::time_point start = Clock::now();
    const auto all_have_one = std::make_shared<Request>();
    all_have_one->kind = Kind::Barrier;
    all_have_one->name = "SIGTERM";
    try {
      engine->submit(all_have_one);
    } catch (const Error&) {
      if (is_stopped_) return;  // this rank exits anyway
    }
    for (bool has_told = false; !is_stopped_; std::this_thread::sleep_for(5ms)) {
      const bool is_in_vain = abort.network && abort.network->lost();
      if (is_in_vain || (engine->poll(*all_have_one) && !all_have_one->error)) {
        abort.untie();
        return die();
      }
      const Seconds waited = Clock::now() - start;
      if (waited >= std::min<Seconds>(grace, 1s) && !std::exchange(has_told, true)) {
        std::fprintf(stderr,
                     "distopt: rank %d got SIGTERM and has no handler for it. The other ranks have "
                     "%g s to end (DISTOPT_GRACE_SECONDS).\n",
                     engine->rank(), grace.count());
      }
      if (waited >= grace) abort(128 + SIGTERM);
    }
  }

  static inline sem_t arrived_;
  static inline pid_t owner_;
  static inline std::atomic<bool> is_stopped_;
};

// Only once Python has flushed its files: a launcher kills all ranks as soon as one has failed.
void exit_with(std::optional<int> status, const PyNetwork* network, bool together) {
  static auto& last_steps = *new std::function<void()>;
  last_steps = [=, finished = network ? network->shared : nullptr] {
    if (finished) finished->finish(together);
    if (status) std::exit(*status);
  };
  Py_AtExit([] { last_steps(); });
}

}  // namespace

void bind_exits(nb::module_& module) {
  nb::class_<Abort>(module, "Abort")
      .def(
          "__init__",
          [](Abort* self, const PyNetwork* network, bool by_signal, const nb::bytes& text,
             int lifeline) {
            new (self)
                Abort{network ? network->shared : nullptr, by_signal, text.c_str(), lifeline};
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("__call__", [](const Abort& self, int status) { self(status); });
  nb::class_<Alarm>(module, "Alarm")
      .def(nb::init<std::string, const Limits&, std::string, Abort>())
      .def("release", &Alarm::release)
      .def("stop", &Alarm::stop);
  nb::class_<SigtermDelay>(module, "SigtermDelay")
      .def(nb::init<nb::handle, double, Abort>())
      .def("stop", &SigtermDelay::stop);
  module.def("await_output", await_output, nb::call_guard<WithoutGil>());
  module.def("exit_with", exit_with, nb::arg().none(), nb::arg().none(), nb::arg());
}

}  // namespace distopt::python
