// The ranks of a job that spans hosts, as two levels of transports.
//
// The ranks of a host share a *local* transport. The k-th ranks of all hosts form *lane* k, in
// which a rank's number is its host's. There are as many lanes as the smallest host has ranks, and
// only they use the network. Lane 0 holds the hosts' *leaders*.
#pragma once

#include <memory>
#include <vector>

#include "transport/messages.h"

namespace distopt {

struct Hierarchy {
  // The same on every rank.
  std::vector<int> host_of;               // by rank
  std::vector<std::vector<int>> members;  // by host, in the order of their local ranks
  int lanes = 0;
  int most_ranks = 0;           // on any host
  std::size_t piece_bytes = 0;  // in a lane
  int steps_in_flight = 0;      // in a lane
  std::vector<std::byte> note;  // scratch, of a size that fits a piece of every transport

  int host = 0;
  std::unique_ptr<Transport> local;
  std::unique_ptr<MessageTransport> lane;  // null on ranks that are in none

  int hosts() const { return static_cast<int>(members.size()); }
};

}  // namespace distopt
