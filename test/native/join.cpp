// Ranks in join(), with the progress thread as the driver and with the waiting one.
#include <random>

#include "errors.h"
#include "harness.h"

namespace distopt::test {
namespace {

int join(Engine& engine, bool in_background) {
  const auto request = std::make_shared<Request>();
  request->kind = Kind::Barrier;
  request->joins = true;
  engine.submit(request);
  while (in_background && !engine.poll(*request)) std::this_thread::yield();
  engine.wait(*request);
  return request->last_to_join;
}

const Test uneven("ranks join after different numbers of requests", [](Engine& engine) {
  const int size = engine.size();
  for (int epoch = 0; epoch < 2 * size; ++epoch) {
    for (int batch = 0; batch < (engine.rank() + epoch) % size; ++batch) {
      std::vector<float> values(1 + 70'000 * (epoch % 2), -2);
      const auto request = request_over(Kind::Allreduce, values);
      request->reduction.op = batch % 2 ? ReduceOp::Max : ReduceOp::Sum;
      engine.run(request);
      check(request->joined == batch + 1);
      check(values.back() == (batch % 2 ? -2 : -2 * (size - request->joined)));
      check_throws<Error>([&] { engine.run(request_over(Kind::Broadcast, values)); }, "join()");
    }
    check(join(engine, epoch >= size) == size - 1 - epoch % size);
  }
});

const Test pending("ranks join with requests that others lack", [](Engine& engine) {
  constexpr int kNames = 16;
  std::mt19937 own(engine.rank());
  for (int turn = 0; turn < 8; ++turn) {
    // Name n is made by the ranks whose bits are set in n.
    std::vector<int> names;
    for (int name = 0; name < kNames; ++name) {
      if (name >> engine.rank() & 1) names.push_back(name);
    }
    std::ranges::shuffle(names, own);
    std::vector<std::vector<float>> values(kNames, std::vector<float>(3, 1 << engine.rank()));
    std::vector<std::shared_ptr<Request>> requests;
    for (const int name : names) {
      requests.push_back(request_over(Kind::Allreduce, values[name], std::to_string(name)));
      engine.submit(requests.back());
    }
    join(engine, turn % 2);
    for (const auto& request : requests) check(engine.poll(*request));
    for (const int name : names) check(values[name][2] == name % (1 << engine.size()));
  }
});

}  // namespace
}  // namespace distopt::test
