// What ranks in join() do for the others.
//
// A joined rank sends its header without knowing the request. One that has it then broadcasts a
// plan, and all run the request in pieces, to which a joined rank adds the op's identity.
#pragma once

#include <span>
#include <string>

#include "engine/agreement.h"

namespace distopt {

// Runs the agreed request, which is null on joined ranks. If it cannot do without them,
// nothing is changed, and the reason is returned on the ranks that made it.
std::string run_with_joined_ranks(Transport& transport, Request* request,
                                  std::span<const Header> headers, const Summary& summary,
                                  const Group& group);

struct Arrival {
  std::uint64_t round = 0;  // the first in which the rank was in join()
  Clock::time_point time;
};

// All ranks call this once all have joined, and get the same rank of the whole job.
int find_last_to_join(Transport& transport, Arrival own, const Group& group);

}  // namespace distopt
