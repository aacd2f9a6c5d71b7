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

  // While a long transfer has enough in flight to go on unattended: how long to sleep between
  // polls. A thread that does not spin then sleeps at once, and leaves its core to the computation.
  Clock::duration nap{};

  // Only a thread that has nothing else to do should spin: a progress thread competes with compute.
  bool may_spin = true;

  // Lets the progress thread sleep while the program computes, since every poll takes the core from
  // it. Returns early for news, and false at once if a thread is waiting.
  std::function<bool(Clock::duration)> doze = [](Clock::duration) { return false; };

  // How to sleep while polling the network.
  std::function<void(Clock::duration)> pause = [](auto time) { std::this_thread::sleep_for(time); };

  static constexpr std::chrono::milliseconds kLongestSleep{20};

  // For a wait that the awaited rank ends by waking this one. `sleep(hint)` must return within
  // kLongestSleep. On a crowded host it sleeps at once: a yield does not reach the ranks of another
  // scheduling group, and launchers give each rank its own session.
  template <class Ready, class Sleep>
  void until(Ready ready, Sleep sleep) {
    wait(ready, sleep, !crowded_);
  }

  template <class Ready>
  void until(Ready ready) {
    using namespace std::chrono_literals;
    if (!may_spin) {
      for (const Clock::time_point start = Clock::now();; on_long_wait(start)) {
        if (ready()) return;
        if (meanwhile) meanwhile();
        if (!doze(std::max<Clock::duration>(pause_after(Clock::now() - start), 250us))) break;
      }
    }
    wait(ready, std::cref(pause), true);
  }

 private:
  template <class Ready, class Sleep>
  void wait(Ready ready, Sleep sleep, bool yields) {
    using namespace std::chrono_literals;
    if (ready()) return;
    const bool spins = may_spin && !crowded_;
    const Clock::duration spin_limit = spins ? 30us : 0us;
    const Clock::duration yield_limit = spins ? 5000us : (yields && nap < 50us ? 200us : 0us);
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
        sleep(pause_after(waited));
      }
    }
  }

  // In proportion to the wait so far, so that oversleeping costs a few percent at most.
  Clock::duration pause_after(Clock::duration waited) const {
    return std::min<Clock::duration>(std::max(waited / 32, nap), std::chrono::milliseconds(2));
  }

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
