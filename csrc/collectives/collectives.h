// The algorithms. Ranks have already agreed on what they pass here.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "collectives/stream.h"
#include "kernels/kernels.h"
#include "transport/transport.h"

namespace distopt {

// A few numbers that are summed over the ranks while they agree, and so cost no round of their own.
using Sums = std::array<double, 4>;

// All that a round's header adds up over the ranks.
struct Totals {
  Sums sums{};
  double blocked = 0;  // the seconds for which the request before held up the program

  void add(const Totals& other) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += other.sums[i];
    blocked += other.blocked;
  }
};

// Reductions. `dtype` is what travels, so for a stream that rounds it is the wire's.

void allreduce(Transport& transport, const Stream& stream, DType dtype, const Reduction& reduction);

// Whether it is faster for every rank to reduce all of `bytes` than to divide the work.
bool suits_one_phase(const Transport& transport, std::size_t bytes);

// The second half of a one-phase allreduce: each rank's whole stream lies at `offset` in `inbox`.
void reduce_inbox(Transport& transport, Inbox inbox, std::size_t offset, const Stream& stream,
                  DType dtype, const Reduction& reduction);

// Rank r gets the reduction of everyone's streams[r].
void reducescatter(Transport& transport, std::span<const Stream> streams, DType dtype,
                   const Reduction& reduction);

// The same in direct steps. If there is a `target`, it takes this rank's result instead.
void reduce_parts(Transport& transport, std::span<const Stream> streams, const Stream* target,
                  DType dtype, const Reduction& reduction);

// Moves

void broadcast(Transport& transport, const Stream& stream, int root);

// Everyone gets rank r's streams[r].
void allgather(Transport& transport, std::span<const Stream> streams);

// The same in direct steps, with this rank's contribution read from `source`.
void share_parts(Transport& transport, std::span<const Stream> streams, const Stream& source);

// Rank r gets sent[r], and received[r] comes from it. `longest` is the most bytes that any rank
// sends to any other.
void alltoall(Transport& transport, std::span<const Stream> sent, std::span<const Stream> received,
              std::size_t longest);

// Every rank's `values`, by rank. All pass the same number of them.
template <class T>
std::vector<T> allgather_values(Transport& transport, std::span<const T> values) {
  std::vector<T> all(values.size() * transport.size);
  std::vector<Stream> streams(transport.size);
  for (int peer = 0; peer < transport.size; ++peer) {
    streams[peer].append(reinterpret_cast<const std::byte*>(values.data()),
                         reinterpret_cast<std::byte*>(all.data() + peer * values.size()),
                         values.size_bytes());
  }
  allgather(transport, streams);
  return all;
}

// For each offset, runs post(offset) a step ahead of finish(offset, inbox), so that a transfer
// overlaps with the packing of the next.
template <class Post, class Finish>
void pipeline(Transport& transport, std::size_t total_bytes, std::size_t step_bytes, Post post,
              Finish finish) {
  if (total_bytes) post(0);
  for (std::size_t at = 0; at < total_bytes; at += step_bytes) {
    if (at + step_bytes < total_bytes) post(at + step_bytes);
    finish(at, transport.receive());
    transport.release();
  }
}

inline std::size_t divide_up(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

inline std::size_t longest_of(std::span<const Stream> streams) {
  return std::ranges::max_element(streams, {}, &Stream::bytes)->bytes();
}

}  // namespace distopt
