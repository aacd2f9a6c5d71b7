// The engines of one process: that of the whole job, and one for each process set that it is in.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/timeline.h"

namespace distopt {

class Engine;

class ProcessState {
 public:
  Timeline timeline;
  const std::thread::id first_thread = std::this_thread::get_id();  // it has called init()
  std::atomic<Clock::rep> blocked = 0;                              // in all groups so far
  std::atomic<bool> is_named_as_slow = false;

  void add(Engine& engine) {
    const std::lock_guard lock(mutex_);
    engines_.push_back(&engine);
  }

  void remove(Engine& engine) {
    const std::lock_guard lock(mutex_);
    std::erase(engines_, &engine);
  }

  // `visit` may take an engine's lock, so the caller must hold none.
  template <class Visit>
  void for_each(Visit visit) {
    const std::lock_guard lock(mutex_);
    for (Engine* engine : engines_) visit(*engine);
  }

 private:
  std::mutex mutex_;
  std::vector<Engine*> engines_;
};

}  // namespace distopt
