// Chooses and makes a group's transport.
#pragma once

#include <memory>

#include "transport/network.h"
#include "transport/transport.h"

namespace distopt {

// What a rank has to reach the others with.
struct Wiring {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Network> network;  // null in a group of one
  int segment_fd = -1;               // the shared segment, if there is one
  bool crowded = false;              // the host has more ranks than cores
};

std::unique_ptr<Transport> make_transport(const Wiring& wiring);

}  // namespace distopt
