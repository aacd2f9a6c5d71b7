// Shares independent pieces of work among threads.
#pragma once

#include <cstddef>
#include <functional>

namespace distopt {

// Calls `work(i)` once for each i below `count`, on at most `threads` threads, the caller's among
// them. All compute with the caller's floating-point settings. `work` must not throw.
void for_each_in_parallel(std::size_t count, int threads,
                          const std::function<void(std::size_t)>& work);

}  // namespace distopt
