#include "harness.h"

#include <unistd.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <map>

#include "transport/shared_memory.h"
#include "transport/wiring.h"

namespace distopt::test {
namespace {

// A letter for each rank names its host. On hosts in capitals, ranks share no memory.
constexpr std::string_view kWorlds[] = {"a",  "aa",  "AA",   "aaa", "AAA",   "aaaa",    "AAAA",
                                        "ab", "aab", "abab", "abc", "aBBaB", "abcabca", "abcdeaf"};
constexpr unsigned kSecondsPerWorld = 120;

std::vector<const Test*>& all_tests() {
  static std::vector<const Test*> tests;
  return tests;
}

void run_world(const Test& test, std::string_view world) {
  std::printf("%s, on %s\n", test.name, world.data());
  std::fflush(stdout);
  alarm(kSecondsPerWorld);
  const int size = static_cast<int>(world.size());
  const auto networks = make_networks(size);
  std::vector<int> host_of;
  std::map<char, std::shared_ptr<std::byte>> segments;
  for (const char host : world) {
    host_of.push_back(std::tolower(host) - 'a');
    const int ranks = std::ranges::count(world, host);
    segments[host] = std::islower(host) ? map_shared_segment(-1, ranks) : nullptr;
  }
  std::latch connected(size);  // as init() waits for all, which under a sanitizer can take a second
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    const Wiring wiring{rank, host_of, networks[rank], segments[world[rank]], size > 2};
    ranks.emplace_back([&, rank, wiring] {
      auto transport = make_transport(wiring);
      Engine engine(std::move(transport), size > 1 ? networks[rank] : nullptr,
                    std::vector<std::string>(size, "host"), test.limits);
      connected.arrive_and_wait();
      test.body(engine);
      if (engine.broken()) return;
      engine.wait_until_closed();
      check(engine.closed());
    });
  }
}

}  // namespace

Test::Test(const char* name, std::function<void(Engine&)> body, int fewest_ranks, Limits limits)
    : name(name), body(std::move(body)), fewest_ranks(fewest_ranks), limits(limits) {
  all_tests().push_back(this);
}

void check(bool holds, std::source_location where) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: check failed\n", where.file_name(), unsigned(where.line()));
  std::abort();
}

std::shared_ptr<Request> request_over(Kind kind, std::vector<float>& values, std::string name) {
  auto request = std::make_shared<Request>();
  request->kind = kind;
  request->name = std::move(name);
  Tensor& tensor = request->tensors.emplace_back();
  tensor.in = tensor.out = reinterpret_cast<std::byte*>(values.data());
  tensor.dtype = DType::Float32;
  tensor.shape = {std::int64_t(values.size())};
  return request;
}

}  // namespace distopt::test

// Runs the tests whose names contain the argument, or all.
int main(int argc, char** argv) {
  using namespace distopt::test;
  for (const Test* test : all_tests()) {
    if (argc > 1 && std::string(test->name).find(argv[1]) == std::string::npos) continue;
    for (const std::string_view world : kWorlds) {
      if (std::ssize(world) >= test->fewest_ranks) run_world(*test, world);
    }
  }
  std::puts("all passed");
}
