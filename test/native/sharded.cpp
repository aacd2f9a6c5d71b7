// A sharded step has the bits of an allreduce that is followed by the whole update.
#include <array>
#include <random>

#include "harness.h"

namespace distopt::test {
namespace {

using Values = std::vector<float>;

Values noise(std::size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  Values values(count);
  for (float& value : values) value = float(generator() % 17) / 8 - 1;
  return values;
}

std::byte* bytes_of(Values& values) { return reinterpret_cast<std::byte*>(values.data()); }

struct Parameter {
  Values gradient, values;
  std::array<Values, 2> moments;

  UpdateRange range() {
    UpdateRange whole;
    whole.count = values.size();
    whole.gradient = {bytes_of(gradient), DType::Float32};
    whole.parameter = {bytes_of(values), DType::Float32};
    for (int i = 0; i < 2; ++i) whole.state[i] = bytes_of(moments[i]);
    return whole;
  }
};

void run_stage(Engine& engine, ShardStage stage, Parameter& parameter, ShardedTensor tensor) {
  const auto request = request_over(Kind::Allreduce, parameter.gradient);
  request->reduction.op = ReduceOp::Average;
  request->shards = std::make_shared<Shards>(stage, std::vector{tensor});
  engine.run(request);
}

const Test sharded("a sharded update in one pass and in two", [](Engine& engine) {
  AdamSettings settings;
  settings.lr = 0.1;
  for (const std::size_t count : {1, 37, 70'001}) {
    for (const bool in_one_pass : {true, false}) {
      Parameter expected{
          noise(count, engine.rank()), noise(count, 99), {Values(count), Values(count)}};
      Parameter own = expected;
      ShardedTensor tensor;
      tensor.count = count;
      tensor.settings = settings;
      own.moments.fill(Values(tensor.part_of(engine.rank(), engine.size()).count));
      tensor.whole = own.range();
      tensor.values = tensor.whole.gradient;
      if (!in_one_pass) run_stage(engine, ShardStage::Reduce, own, tensor);
      run_stage(engine, in_one_pass ? ShardStage::ReduceAndUpdate : ShardStage::Update, own,
                tensor);

      // Eighths add up exactly, in whatever order the transport adds them.
      const auto request = request_over(Kind::Allreduce, expected.gradient);
      request->reduction.op = ReduceOp::Average;
      engine.run(request);
      kernels().adam(expected.range(), settings);
      check(own.values == expected.values);
    }
  }
});

}  // namespace
}  // namespace distopt::test
