// The exchanges of a sharded optimizer, in which each rank answers for a part of every tensor.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/updates.h"
#include "transport/transport.h"

namespace distopt {

// Elements in memory order.
struct Part {
  std::size_t first = 0, count = 0;
};

struct ShardedTensor {
  static constexpr int kEveryRank = -1;

  Floats values;  // the gradient, or what is to be gathered
  std::size_t count = 0;
  int owner = kEveryRank;

  // For an update. The state covers this rank's part, and the other arrays the whole.
  UpdateRange whole;
  std::variant<AdamSettings, SgdSettings> settings;

  Part part_of(int rank, int size) const;
};

enum class ShardStage {
  Reduce,           // each rank's part of the values becomes the reduction of that part
  Gather,           // each rank's part of the values goes to all
  Update,           // each rank updates its part of the parameters, which then goes to all
  ReduceAndUpdate,  // both in one pass, which leaves the gradients as they are
};

struct Shards {
  ShardStage stage{};
  std::vector<ShardedTensor> tensors;
};

void run_sharded(Transport& transport, const Shards& shards, const Reduction& reduction);

}  // namespace distopt
