// Chooses and makes a group's transport.
#pragma once

#include <memory>
#include <vector>

#include "transport/network.h"
#include "transport/transport.h"

namespace distopt {

// What a rank has to reach the others with.
struct Wiring {
  int rank = 0;
  std::vector<int> host_of;            // by rank, numbered from 0 without gaps
  std::shared_ptr<Network> network;    // null in a group of one
  std::shared_ptr<std::byte> segment;  // what this host's ranks share, or null
  bool crowded = false;                // the host has more ranks than cores
  bool only_barriers = false;          // so that messages need next to no buffers
};

std::unique_ptr<Transport> make_transport(const Wiring& wiring);

}  // namespace distopt
