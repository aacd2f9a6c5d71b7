// The algorithms and the transports' protocols.
#include <random>

#include "harness.h"

namespace distopt::test {
namespace {

float value_at(std::size_t index, int rank) { return float(index % 1009 * (rank + 1)); }
float sum_at(std::size_t index, int size) { return value_at(index, 0) * size * (size + 1) / 2; }

std::vector<float> values_of(int rank, std::size_t count) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = value_at(i, rank);
  return values;
}

void run_and_check(Engine& engine, Kind kind, std::size_t count) {
  const int rank = engine.rank(), size = engine.size();
  const auto split = [&](int from, int to) { return (from + to) % 3 * (count / 3); };
  std::vector<std::int64_t> splits;
  std::size_t own_count = kind == Kind::Allgather ? count / (rank + 1) : count;
  if (kind == Kind::Alltoall) {
    own_count = 0;
    for (int peer = 0; peer < size; ++peer) own_count += splits.emplace_back(split(rank, peer));
  }
  std::vector<float> values = values_of(rank, own_count), expected;
  const auto request = request_over(kind, values);
  request->root = kind == Kind::Broadcast ? count % size : 0;
  request->splits = splits;
  engine.run(request);

  if (kind == Kind::Broadcast) expected = values_of(request->root, count);
  for (int peer = 0; peer < size; ++peer) {
    std::size_t begin = 0, length = count / (peer + 1);
    if (request->reduces()) {
      begin = count / size * peer + std::min<std::size_t>(peer, count % size);
      length = count / size + (std::size_t(peer) < count % size);
    } else if (kind == Kind::Alltoall) {
      for (int to = 0; to < rank; ++to) begin += split(peer, to);
      length = split(peer, rank);
    }
    if (kind == Kind::Broadcast || (kind == Kind::Reducescatter && peer != rank)) continue;
    for (std::size_t i = begin; i < begin + length; ++i) {
      expected.push_back(request->reduces() ? sum_at(i, size) : value_at(i, peer));
    }
  }
  for (const Rows& rows : request->results) {
    const auto* first = reinterpret_cast<const float*>(rows.data.get());
    values.assign(first, first + rows.bytes / sizeof(float));
  }
  check(values == expected);
}

const Test mixed("collectives of all kinds and sizes, back to back", [](Engine& engine) {
  constexpr std::size_t kCounts[] = {0, 1, 17, 2048, 4097, 8193, 32768, 32769, 200'001};
  std::mt19937 shared(1), own(engine.rank());
  for (int turn = 0; turn < 80; ++turn) {
    // A rank that falls behind lets the others run as far ahead as the protocol allows.
    if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const Kind kind = turn % 3 ? Kind(shared() % 5) : Kind::Allreduce;
    run_and_check(engine, kind, kCounts[shared() % std::size(kCounts)]);
  }
  run_and_check(engine, Kind::Allreduce, 1'400'003);
});

const Test compressed("a narrow wire, over several tensors", [](Engine& engine) {
  const float size = engine.size();
  for (const std::size_t count : {1, 4081, 300'001}) {
    for (const DType wire : {DType::Float16, DType::BFloat16}) {
      // Only if the fraction is lost on the way is the mean a multiple of a half.
      std::vector<float> first(count), second(count / 3, 1.0001f + engine.rank());
      for (std::size_t i = 0; i < count; ++i) first[i] = i % 5 + 1.0001f + engine.rank();
      const auto request = request_over(Kind::Allreduce, first);
      request->tensors.push_back(request_over(Kind::Allreduce, second)->tensors[0]);
      request->reduction = {ReduceOp::Average, 1, 4};
      request->wire = wire;
      engine.run(request);
      for (std::size_t i = 0; i < count; ++i) check(first[i] == 4 * (i % 5) + 2 * (size + 1));
      check(second == std::vector<float>(count / 3, 2 * (size + 1)));
    }
  }
});

const Test adasum("Adasum keeps equal tensors, and adds orthogonal ones", [](Engine& engine) {
  const std::size_t rank = engine.rank(), size = engine.size();
  for (const std::size_t count : {1, 11, 100'003}) {
    std::vector<float> equal(count, 3), orthogonal(count), total(count);
    for (std::size_t i = rank; i < count; i += size) orthogonal[i] = value_at(i, 0);
    const auto request = request_over(Kind::Allreduce, equal);
    request->tensors.push_back(request_over(Kind::Allreduce, orthogonal)->tensors[0]);
    request->tensors[1].out = reinterpret_cast<std::byte*>(total.data());
    request->reduction.op = ReduceOp::Adasum;
    engine.run(request);
    check(equal == std::vector<float>(count, 3) && total == values_of(0, count));
  }
});

const Test kernels_stay_in_bounds("every dtype and op, on arbitrary bits", [](Engine& engine) {
  std::mt19937 own(engine.rank());
  const auto names = instruction_sets();
  use_instruction_set(names[engine.size() % names.size()]);
  for (int type = 0; type < int(DType::Float8E4M3FN); ++type) {
    for (int turn = 0; turn < 10; ++turn) {
      const DType dtype = DType(type);
      const Reduction reduction{ReduceOp(turn % 5), turn < 5 ? 1 : -1e30, turn < 5 ? 1 : 0.5};
      try {
        check_reducible(dtype, reduction.op, turn >= 5);
      } catch (const std::invalid_argument&) {
        continue;
      }
      const std::int64_t count = 1 + 97 * turn;
      std::vector<std::byte> bits(count * size_of(dtype));
      for (std::byte& byte : bits) byte = std::byte(own());
      const auto request = std::make_shared<Request>();
      request->reduction = reduction;
      request->tensors.push_back({bits.data(), bits.data(), dtype, {count}, {}});
      request->sums = {1, double(engine.rank())};
      engine.run(request);
      const double size = engine.size();
      check(request->sums == Sums{size, size * (size - 1) / 2});
    }
  }
});

}  // namespace
}  // namespace distopt::test
