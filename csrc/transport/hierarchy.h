// The ranks of a job that spans hosts, as two levels of transports.
//
// The ranks of a host share a *local* transport. The k-th ranks of all hosts form *rail* k, in
// which a rank's number is its host's. There are as many rails as the smallest host has ranks, and
// only they use the network. Rail 0 holds the hosts' *leaders*.
#pragma once

#include <memory>
#include <vector>

#include "transport/messages.h"

namespace distopt {

struct Hierarchy {
  // The same on every rank.
  std::vector<int> host_of;               // by rank
  std::vector<std::vector<int>> members;  // by host, in the order of their local ranks
  int rails = 0;
  int most_ranks = 0;             // on any host
  std::size_t piece_bytes = 0;    // in a rail
  int steps_in_flight = 0;        // in a rail
  std::vector<std::byte> packet;  // scratch, of a size that fits a piece of every transport

  int host = 0;
  std::unique_ptr<Transport> local;
  std::unique_ptr<MessageTransport> rail;  // null on ranks that are in none

  int hosts() const { return static_cast<int>(members.size()); }
};

}  // namespace distopt
