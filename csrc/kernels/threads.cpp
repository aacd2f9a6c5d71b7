#include "kernels/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <system_error>
#include <thread>
#include <vector>

namespace distopt {
namespace {

struct Job {
  std::size_t count;
  const std::function<void(std::size_t)>& work;
  std::fenv_t environment{};  // holds the choice to flush subnormal numbers to zero
  std::atomic<std::size_t> next = 0;
};

void take_part(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  std::fenv_t own;
  std::fegetenv(&own);
  std::fesetenv(&job.environment);
  for (std::size_t i; (i = job.next.fetch_add(1, std::memory_order_relaxed)) < job.count;) {
    job.work(i);
  }
  std::fesetenv(&own);
}

// PyTorch's OpenMP threads spin for a while after each operation, so threads of our own would
// compete with them for the cores. The runtimes of GCC, LLVM and Intel all have this entry point.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

OpenMpParallel loaded_openmp() {
  return reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}

}  // namespace

void for_each_in_parallel(std::size_t count, int threads,
                          const std::function<void(std::size_t)>& work) {
  if (threads <= 1 || count <= 1) {
    for (std::size_t i = 0; i < count; ++i) work(i);
    return;
  }
  Job job{count, work};
  std::fegetenv(&job.environment);
  // The whole team is asked for, since a smaller one would make OpenMP end the other threads.
  static const OpenMpParallel openmp = loaded_openmp();
  if (openmp) return openmp(take_part, &job, static_cast<unsigned>(threads), 0);

  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min<std::size_t>(threads, count)) {
      helpers.emplace_back(take_part, &job);
    }
  } catch (const std::system_error&) {
    // The threads that did start do all of the work.
  }
  take_part(&job);
}

}  // namespace distopt
