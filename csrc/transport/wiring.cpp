#include "transport/wiring.h"

#include <algorithm>
#include <numeric>

#include "transport/hierarchy.h"
#include "transport/shared_memory.h"

namespace distopt {
namespace {

constexpr std::size_t kOutboxBytes = 1 << 20;
constexpr std::size_t kSmallestPiece = 2 << 10;
constexpr std::size_t kLargestPacket = 16 << 10;

// A rail's outbox grows with the hosts, for a while, so that its messages stay worth sending.
constexpr std::size_t kRailPiece = 16 << 10;
constexpr std::size_t kSmallestRailOutbox = 256 << 10, kLargestRailOutbox = 2 << 20;

std::size_t piece_of(std::size_t outbox_bytes, std::size_t ranks) {
  return std::max(outbox_bytes / ranks / kCacheLine * kCacheLine, kSmallestPiece);
}

std::unique_ptr<Transport> within_host(const Wiring& wiring, const std::vector<int>& members,
                                       std::size_t message_bytes, std::shared_ptr<Waiter> waiter) {
  const int size = static_cast<int>(members.size());
  if (size > 1 && !wiring.segment) {
    return make_message_transport(wiring.network, wiring.rank, {members, kLocalTags, message_bytes},
                                  std::move(waiter));
  }
  return make_shared_memory_transport(wiring.segment ? wiring.segment : map_shared_segment(-1, 1),
                                      std::ranges::find(members, wiring.rank) - members.begin(),
                                      size, std::move(waiter));
}

std::shared_ptr<Hierarchy> make_hierarchy(const Wiring& wiring, std::shared_ptr<Waiter> waiter) {
  auto made = std::make_shared<Hierarchy>();
  Hierarchy& all = *made;
  all.host_of = wiring.host_of;
  all.members.resize(std::ranges::max(all.host_of) + 1);
  for (std::size_t rank = 0; rank < all.host_of.size(); ++rank) {
    all.members[all.host_of[rank]].push_back(rank);
  }
  const auto [smallest, largest] = std::ranges::minmax(all.members, {}, &std::vector<int>::size);
  all.rails = smallest.size();
  all.most_ranks = largest.size();
  const std::size_t outbox_bytes =
      std::clamp(all.hosts() * kRailPiece, kSmallestRailOutbox, kLargestRailOutbox);
  all.piece_bytes =
      std::min(piece_of(outbox_bytes, all.hosts()), wiring.network->largest_at_once());
  const bool is_small =
      outbox_bytes <= 2 * kSmallestRailOutbox && all.piece_bytes <= 4 * kRailPiece;
  all.steps_in_flight = is_small ? 16 : 8;
  const std::size_t local_piece = shared_piece_bytes(all.most_ranks);
  all.packet.resize(std::min({kLargestPacket, all.piece_bytes, local_piece}));

  all.host = all.host_of[wiring.rank];
  all.local = within_host(wiring, all.members[all.host], local_piece, waiter);
  if (all.local->rank < all.rails) {
    Channel rail{{}, kRailTags, all.piece_bytes, all.steps_in_flight};
    for (const auto& ranks : all.members) rail.members.push_back(ranks[all.local->rank]);
    all.rail = make_message_transport(wiring.network, wiring.rank, std::move(rail), waiter);
  }
  return made;
}

}  // namespace

std::unique_ptr<Transport> make_transport(const Wiring& wiring) {
  const auto waiter = std::make_shared<Waiter>(wiring.crowded);
  if (wiring.network) waiter->pause = std::bind_front(&Network::pause, wiring.network);
  std::vector<int> everyone(wiring.host_of.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  const std::size_t piece_bytes =
      wiring.only_barriers ? 2 * kCacheLine : piece_of(kOutboxBytes, everyone.size());
  if (std::ranges::max(wiring.host_of) == 0) {
    return within_host(wiring, everyone, piece_bytes, waiter);
  }
  auto transport = make_message_transport(wiring.network, wiring.rank,
                                          {everyone, kDirectTags, piece_bytes}, waiter);
  transport->hierarchy = make_hierarchy(wiring, waiter);
  return transport;
}

}  // namespace distopt
