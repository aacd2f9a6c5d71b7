// Measures from any thread for how long one thread has been running.
#pragma once

#include <pthread.h>
#include <time.h>

#include <algorithm>

#include "transport/waiter.h"

namespace distopt {

class WorkMeter {
 public:
  // Of the calling thread. It counts from that thread's start.
  WorkMeter() { pthread_getcpuclockid(pthread_self(), &clock_); }

  void reset() { start_ = total(); }
  Clock::duration worked() const { return std::max(total() - start_, Clock::duration{}); }

 private:
  // Zero once the thread has ended.
  Clock::duration total() const {
    timespec time{};
    clock_gettime(clock_, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  clockid_t clock_{};
  Clock::duration start_{};
};

}  // namespace distopt
