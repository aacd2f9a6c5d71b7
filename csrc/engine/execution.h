// Carries out one request: turns its tensors into streams, and calls the algorithm.
#pragma once

#include <utility>
#include <vector>

#include "collectives/collectives.h"
#include "engine/request.h"

namespace distopt {

class Execution {
 public:
  Execution(Transport& transport, Request& request);

  // A small allreduce sends its data along with the greeting, before ranks know that they agree.
  // Writes that data to `place`, if it fits in `room`.
  void offer_early(std::byte* place, std::size_t room);

  // Completes the request. Takes over the greeting's step, in which early data lie at `offset`.
  void finish(Inbox greetings, std::size_t offset);

 private:
  Reduction reduction() const;
  void run_adasum();
  void run_broadcast();
  void run_allgather();
  void run_reducescatter();
  void run_alltoall();

  Transport& transport_;
  Request& request_;
  std::vector<std::pair<DType, Stream>> allreduced_;  // one stream for each dtype
  bool sent_early_ = false;
};

}  // namespace distopt
