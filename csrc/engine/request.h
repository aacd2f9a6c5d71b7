// One collective, as a rank asks for it.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collectives/collectives.h"
#include "collectives/sharded.h"
#include "kernels/kernels.h"
#include "transport/waiter.h"

namespace distopt {

enum class Kind : std::uint8_t {
  Allreduce,
  Broadcast,
  Allgather,
  Reducescatter,
  Alltoall,
  Barrier
};

// Dense memory with a shape. The requester keeps it alive until the request is done.
struct Tensor {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;  // null where the collective decides the size, and allocates
  DType dtype{};
  std::vector<std::int64_t> shape;
  std::vector<int>
      axis_order;            // from the slowest axis in memory to the fastest; empty if row-major
  std::size_t position = 0;  // in the requester's list, which may have gaps
  bool external = false;     // another library moves it, so to the core its rows are empty

  std::size_t rows() const { return shape.empty() ? 1 : shape[0]; }
  std::size_t row_bytes() const;
  std::size_t bytes() const { return rows() * row_bytes(); }
};

// A result whose first dimension depends on the other ranks.
struct Rows {
  std::shared_ptr<std::byte> data;
  std::size_t bytes = 0;
  std::vector<std::int64_t> counts;  // the rows from each rank; for reducescatter, those to each
};

struct Request {
  // Requests of one kind and name match across ranks in the order in which they were made.
  Kind kind{};
  std::string name;
  bool joins = false;  // a barrier until which this rank adds the identity to others' requests

  // What ranks must agree on.
  std::vector<Tensor> tensors;
  Reduction reduction;
  int root = 0;
  bool weighted = false;      // Average divides by the sum of sums[0], not by the number of ranks
  bool over_active = false;   // Average divides by the number of ranks that are not in join()
  std::optional<DType> wire;  // allreduce: wider floats travel as this 16-bit type
  bool quantised = false;     // allreduce: int8 travels, and the tensors' second half are residuals
  std::string context;        // anything else, in words that suit an error message

  // Makes an allreduce one of a sharded optimizer. `context` must then say which stage it is.
  std::shared_ptr<const Shards> shards;

  // What may differ.
  std::vector<std::int64_t> splits;  // alltoall: the rows for each rank
  Sums sums{};                       // replaced by the sum over ranks
  std::vector<std::string> labels;   // by position, for error messages
  bool yields = false;               // is `declined` once an active rank waits for another one
  bool tentative = false;            // a mismatch is expected at times, and sets `declined`
  bool follows_up = false;           // made by distopt's own thread, to finish a described request
  std::function<void()> on_done;     // called under the engine's lock, in the order of completion

  // The outcome.
  std::vector<Rows> results;
  bool declined = false;
  int joined = 0;          // the ranks that were in join()
  int last_to_join = 0;    // of a join, as a rank of the whole job
  std::uint64_t turn = 0;  // counts the agreed requests whose tensors are external, from 1
  std::exception_ptr error;

  // The engine's own, under its lock.
  bool done = false;
  std::uint64_t key = 0;        // a hash of kind and name
  std::uint64_t signature = 0;  // a hash of what ranks must agree on
  Clock::time_point submitted;

  // Refuses what is wrong on this rank alone with std::invalid_argument, and computes the hashes.
  void prepare(int size);

  // The first dimension may differ between ranks.
  bool has_own_rows() const { return kind == Kind::Allgather || kind == Kind::Alltoall; }
  std::span<const Tensor> sent() const { return {tensors.data(), tensors.size() >> quantised}; }
  bool reduces() const { return kind == Kind::Allreduce || kind == Kind::Reducescatter; }
};

const char* name_of(Kind kind);

}  // namespace distopt
