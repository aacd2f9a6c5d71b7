// Carries out one request: turns its tensors into streams, and calls the algorithm.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "collectives/collectives.h"
#include "engine/request.h"
#include "kernels/subnormals.h"

namespace distopt {

// Stays on the thread that made it.
class Execution {
 public:
  Execution(Transport& transport, Request& request);

  // A small allreduce sends its data along with the header, before ranks know that they agree.
  // Writes that data to `place`, if it fits in `room`, and returns the bytes written.
  std::size_t offer_early(std::byte* place, std::size_t room);

  // Completes the request. Takes over the header's step, in which early data lie at `offset`.
  void finish(Inbox headers, std::size_t offset);

  // Completes the request when no step is open: after reduce_headers(), or with no header at all.
  void run();

 private:
  friend std::optional<Totals> reduce_headers(Transport&, std::uint64_t, const Totals&, Execution*);

  // What the ranks do to the elements of a stream as they travel.
  struct Method {
    DType dtype;
    Reduction reduction;
  };

  Stream empty_stream(DType dtype) const;
  Method prepare(std::span<Stream> streams, DType dtype) const;
  int averaged_ranks() const;
  Reduction reduction() const;
  void run_allreduce();
  void run_adasum();
  void run_quantised();
  void run_broadcast();
  void run_allgather();
  void run_reducescatter();
  void run_alltoall();

  Transport& transport_;
  Request& request_;
  std::vector<std::pair<DType, Stream>> allreduced_;  // one stream for each dtype
  std::optional<KeepSubnormals> subnormals_;
  bool sent_early_ = false;
  bool is_in_packet_ = false;
};

// The header on a transport that has a hierarchy. It is reduced, not gathered, so its size does
// not grow with the ranks. If all pass the same `fingerprint`, and it is not 0, this returns the
// sum of their `own`, and the request can run(). A small allreduce has then sent its data
// already. Otherwise it returns nothing on all ranks. `execution` is null on a rank that has no
// request.
std::optional<Totals> reduce_headers(Transport& transport, std::uint64_t fingerprint,
                                     const Totals& own, Execution* execution);

}  // namespace distopt
