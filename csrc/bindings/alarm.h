// Watches a call that holds the GIL and cannot be interrupted, as MPI_Init does.
#pragma once

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "engine/engine.h"

namespace distopt::python {

class Alarm {
 public:
  // Until stop(), warns of the wait for `awaited`, and ends the process at the deadline.
  // Before MPI has reached it, MPICH's launcher ends the others only if that is `by_signal`.
  Alarm(std::string awaited, const Limits& limits, bool by_signal)
      : thread_([=](std::stop_token stop) {
          if (!runs_out(awaited, limits, stop)) return;
          // Launchers drop the output that they have not yet forwarded.
          std::this_thread::sleep_for(Seconds{0.2});
          if (by_signal) std::raise(SIGKILL);
          std::_Exit(1);
        }) {}

  void stop() { thread_ = {}; }

 private:
  static bool runs_out(const std::string& awaited, const Limits& limits, std::stop_token stop) {
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    const Seconds deadline = limits.timeout.value_or(Seconds::max());
    for (Seconds waited{0}; waited < deadline;) {
      const Seconds next = std::min(waited + limits.warning, deadline);
      stopped.wait_for(lock, stop, next - waited, [] { return false; });
      if (stop.stop_requested()) return false;
      waited = next;
      if (!limits.print_warnings && waited < deadline) continue;
      std::fprintf(
          stderr, "distopt: this rank has waited %g s for %s.%s\n", waited.count(), awaited.c_str(),
          waited < deadline ? "" : " Giving up; to wait on, raise DISTOPT_TIMEOUT_SECONDS.");
    }
    return true;
  }

  std::jthread thread_;
};

}  // namespace distopt::python
