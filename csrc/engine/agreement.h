// How ranks agree on what to do next, before any tensor is written.
//
// A round starts with every rank sharing a fixed-size header on its next request. If all
// headers are alike, that request runs. If they name one request with different details, it fails
// everywhere. If they name different requests, ranks negotiate an order.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "engine/wording.h"
#include "transport/transport.h"

namespace distopt {

enum class Presence : std::uint8_t {
  Active,
  Joining,  // in join(), with a request that it made before
  Joined,   // in join(), and goes along with the others' request
  Left,
};

struct Header {
  Presence presence = Presence::Active;
  bool tentative = false;
  bool records = false;      // rank 0 of the job writes a timeline
  bool has_events = false;   // for that timeline
  std::uint32_t queued = 0;  // how many requests the rank has
  std::uint32_t fresh = 0;   // how many of them are new since the last negotiation
  float blocked = 0;         // as in Totals
  std::uint64_t key = 0;
  std::uint64_t signature = 0;
  Sums sums{};

  Totals totals() const { return {sums, blocked}; }

  // If all headers are plain and have one signature, the request runs and nothing else is needed.
  bool is_plain() const { return presence == Presence::Active && !records && !has_events; }
};
static_assert(sizeof(Header) == kCacheLine);

enum class Verdict { Agreed, DetailsDiffer, RequestsDiffer, AllJoined, SomeoneLeft };

// What the headers say together.
struct Summary {
  Verdict verdict = Verdict::Agreed;
  Totals totals;
  int joined = 0;
  bool tentative = true;
  bool records = false;
  bool has_events = false;
};

// Reads everyone's header into `headers`.
Summary read_headers(Inbox inbox, std::vector<Header>& headers);
std::vector<int> ranks_with(Presence presence, std::span<const Header> headers);

// The message for Verdict::DetailsDiffer. All ranks call it; joined ones with null.
std::string find_mismatch(Transport& transport, const Request* request,
                          std::span<const Header> headers, const Group& group);

// Finds the requests that all ranks have. Either one rank proposes all its keys, or all ranks
// propose their fresh ones, whichever is less. Then a vector of votes is reduced. So a rank's cost
// grows neither with the number of ranks nor with the requests that have been waiting.
class Negotiation {
 public:
  static constexpr std::uint32_t kAnyNumber = std::numeric_limits<std::uint32_t>::max();

  // `in_join` is the number of ranks that were in join() at the last negotiation, and is updated.
  Negotiation(Transport& transport, std::span<const Header> headers, int& in_join);

  bool wants_all_keys() const { return leader_ == transport_.rank; }

  // Whether this rank votes for any key with kAnyNumber, and not with the uses that it has.
  bool goes_along() const;

  // Takes all keys of this rank if they are wanted, else its fresh ones. Returns each key once.
  std::vector<std::uint64_t> propose(std::span<const std::uint64_t> own);

  // Replaces each vote by the lowest.
  void count(std::vector<std::uint32_t>& votes);

 private:
  Transport& transport_;
  std::span<const Header> headers_;
  int leader_ = -1;
};

// Every rank's text, by rank.
std::vector<std::string> allgather_text(Transport& transport, const std::string& text);

}  // namespace distopt
