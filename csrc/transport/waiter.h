// How a rank waits for others: it spins briefly, then yields its core, then sleeps.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

namespace distopt {

using Clock = std::chrono::steady_clock;

class Waiter {
 public:
  // A host is crowded if it has more ranks than cores. Spinning there delays the awaited rank.
  explicit Waiter(bool crowded) : crowded_(crowded) {}

  // Called at least every kLongestSleep of a long wait, with its start. Throws to end the wait.
  std::function<void(Clock::time_point)> on_long_wait = [](Clock::time_point) {};

  // Work that must go on during a wait, and that wakes nobody. Empty if there is none.
  std::function<void()> meanwhile;

  // Only a thread that has nothing else to do should spin: a progress thread competes with compute.
  bool may_spin = true;

  static constexpr std::chrono::milliseconds kLongestSleep{20};

  // `sleep(hint)` must return within kLongestSleep. If nothing can wake it, it sleeps for `hint`.
  template <class Ready, class Sleep>
  void until(Ready ready, Sleep sleep) {
    using namespace std::chrono_literals;
    if (ready()) return;
    const bool spins = may_spin && !crowded_;
    const Clock::duration spin_limit = spins ? 30us : 0us;
    const Clock::duration yield_limit = spins ? 5000us : 200us;
    const Clock::time_point start = Clock::now();
    while (!ready()) {
      if (meanwhile) meanwhile();
      const Clock::duration waited = Clock::now() - start;
      if (waited < spin_limit) {
        relax();
      } else if (waited < yield_limit) {
        sched_yield();
      } else {
        on_long_wait(start);
        // In proportion to the wait so far, so that oversleeping costs a few percent at most.
        sleep(std::min<Clock::duration>(waited / 32, 2ms));
      }
    }
  }

  template <class Ready>
  void until(Ready ready) {
    until(ready, [](Clock::duration hint) { std::this_thread::sleep_for(hint); });
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool crowded_;
};

}  // namespace distopt
