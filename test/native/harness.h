// Runs the core with threads as ranks, so that the sanitizers see both sides of every exchange.
#pragma once

#include <cstdio>
#include <functional>
#include <source_location>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace distopt::test {

// A `const Test` at namespace scope registers itself. Its body runs on each rank of worlds of
// `fewest_ranks` or more, on one host and on several.
struct Test {
  const char* name;
  std::function<void(Engine&)> body;
  int fewest_ranks;
  Limits limits;

  Test(const char* name, std::function<void(Engine&)> body, int fewest_ranks = 1,
       Limits limits = {});
};

void check(bool holds, std::source_location where = std::source_location::current());

template <class Expected>
void check_throws(const std::function<void()>& action, const std::string& words,
                  std::source_location where = std::source_location::current()) {
  try {
    action();
  } catch (const Expected& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return;
    std::fprintf(stderr, "%s\n", error.what());
  }
  check(false, where);
}

// A request that works in place on `values`.
std::shared_ptr<Request> request_over(Kind kind, std::vector<float>& values, std::string name = "");

// One network for each rank, all connected.
std::vector<std::shared_ptr<Network>> make_networks(int size);

}  // namespace distopt::test
