// How ranks agree on what to do next, before any tensor is written.
//
// A round starts with a greeting: every rank shares a fixed-size note on its oldest request. If all
// notes are alike, that request runs. If they name one request with different details, it fails
// everywhere. If they name different requests, ranks negotiate an order.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "transport/transport.h"

namespace distopt {

enum class Presence : std::uint32_t { Active, Left };

struct Greeting {
  Presence presence = Presence::Active;
  std::uint32_t tentative = false;
  std::uint64_t key = 0;
  std::uint64_t signature = 0;
  std::uint64_t pending = 0;  // how many requests the rank has
  Tally tally{};
};
static_assert(sizeof(Greeting) == kCacheLine);

enum class Verdict { Agreed, DetailsDiffer, RequestsDiffer, SomeoneLeft };

// Reads everyone's greeting into `greetings`.
Verdict read_greetings(Inbox inbox, std::vector<Greeting>& greetings);

// The message for Verdict::DetailsDiffer. All ranks call it.
std::string find_mismatch(Transport& transport, const Request& request,
                          std::span<const Greeting> greetings);

struct Order {
  std::vector<std::size_t> ready;  // indices into this rank's keys, in the order to run them
  bool all_blocked = false;
};

// Finds the requests that all ranks have. The rank with the fewest sends its keys to all, and a
// vector of votes is reduced, so a rank's cost does not grow with the number of ranks.
// `blocked` says that this rank will make no new request until one of these completes.
Order negotiate(Transport& transport, std::span<const Greeting> greetings,
                std::span<const std::uint64_t> keys, bool blocked);

// Every rank's text, by rank.
std::vector<std::string> allgather_text(Transport& transport, const std::string& text);

}  // namespace distopt
