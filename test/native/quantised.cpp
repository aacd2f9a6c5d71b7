// What a quantised mean lacks is in the senders' residuals.
#include <cmath>

#include "harness.h"

namespace distopt::test {
namespace {

using Values = std::vector<float>;

void allreduce(Engine& engine, Values& values, ReduceOp op) {
  const auto request = request_over(Kind::Allreduce, values);
  request->reduction.op = op;
  engine.run(request);
}

const Test quantised(
    "a quantised mean and its residuals",
    [](Engine& engine) {
      Values senders{float(engine.is_sender())};
      allreduce(engine, senders, ReduceOp::Sum);
      for (const std::size_t count : {1, 129, 300'001}) {
        Values values(count), residuals(count);
        for (std::size_t i = 0; i < count; ++i) values[i] = std::sin(float(i) + engine.rank());
        Values exact = values;
        allreduce(engine, exact, ReduceOp::Average);

        const auto request = request_over(Kind::Allreduce, values);
        request->tensors.push_back(request_over(Kind::Allreduce, residuals)->tensors[0]);
        request->reduction.op = ReduceOp::Average;
        request->quantised = true;
        engine.run(request);

        allreduce(engine, residuals, ReduceOp::Sum);
        for (std::size_t i = 0; i < count; ++i) {
          check(std::abs(values[i] - exact[i]) < 0.02f);
          check(std::abs(values[i] + residuals[i] / senders[0] - exact[i]) < 1e-5f);
        }
      }
    },
    2);

}  // namespace
}  // namespace distopt::test
