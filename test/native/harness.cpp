#include "harness.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "transport/messages.h"
#include "transport/shared_memory.h"

namespace distopt::test {
namespace {

constexpr int kMostRanks = 4;
constexpr unsigned kSecondsPerWorld = 120;

std::vector<const Test*>& all_tests() {
  static std::vector<const Test*> tests;
  return tests;
}

void run_world(const Test& test, int size, bool shares_memory) {
  std::printf("%s, on %d ranks, %s\n", test.name, size, shares_memory ? "memory" : "messages");
  std::fflush(stdout);
  alarm(kSecondsPerWorld);
  const auto networks = make_networks(size);
  const auto segment = map_shared_segment(-1, size);
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      const bool crowded = size > 2;
      auto transport = shares_memory ? make_shared_memory_transport(segment, rank, size, crowded)
                                     : make_message_transport(networks[rank], rank, size, crowded);
      Engine engine(std::move(transport), size > 1 ? networks[rank] : nullptr,
                    std::vector<std::string>(size, "host"), test.limits);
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
    for (int size = test->fewest_ranks; size <= kMostRanks; ++size) {
      run_world(*test, size, true);
      if (size > 1) run_world(*test, size, false);
    }
  }
  std::puts("all passed");
}
