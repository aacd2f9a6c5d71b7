#include "engine/agreement.h"

#include <map>
#include <unordered_set>

#include "collectives/collectives.h"
#include "engine/values.h"

namespace distopt {

Summary read_greetings(Inbox inbox, std::vector<Greeting>& greetings) {
  greetings.resize(inbox.size());
  Summary summary;
  const Greeting* first = nullptr;
  for (std::size_t peer = 0; peer < inbox.size(); ++peer) {
    Greeting& greeting = greetings[peer];
    std::memcpy(&greeting, inbox[peer], sizeof greeting);
    summary.records |= greeting.records;
    summary.has_events |= greeting.has_events;
    if (greeting.presence == Presence::StandsIn) {
      ++summary.stand_ins;
      continue;
    }
    if (!first) first = &greeting;
    if (greeting.presence == Presence::Left) {
      summary.verdict = Verdict::SomeoneLeft;
    } else if (greeting.key != first->key) {
      summary.verdict = std::max(summary.verdict, Verdict::RequestsDiffer);
    } else if (greeting.signature != first->signature) {
      summary.verdict = std::max(summary.verdict, Verdict::DetailsDiffer);
    }
    summary.tentative &= greeting.tentative;
    for (std::size_t i = 0; i < greeting.tally.size(); ++i) summary.tally[i] += greeting.tally[i];
  }
  if (!first) summary.verdict = Verdict::AllJoined;
  return summary;
}

std::vector<int> ranks_with(Presence presence, std::span<const Greeting> greetings) {
  std::vector<int> ranks;
  for (std::size_t peer = 0; peer < greetings.size(); ++peer) {
    if (greetings[peer].presence == presence) ranks.push_back(static_cast<int>(peer));
  }
  return ranks;
}

std::string find_mismatch(Transport& transport, const Request* request,
                          std::span<const Greeting> greetings, const Roster& roster) {
  // One rank speaks for all that have its signature.
  std::map<std::uint64_t, int> first_with;
  std::vector<int> speakers(transport.size, kNoSpeaker);
  for (int peer = 0; peer < transport.size; ++peer) {
    if (greetings[peer].presence == Presence::StandsIn) continue;
    speakers[peer] = first_with.try_emplace(greetings[peer].signature, peer).first->second;
  }
  const bool speaks = speakers[transport.rank] == transport.rank;
  const auto descriptions = allgather_text(transport, speaks ? describe(*request, roster) : "");
  return request ? explain_mismatch(*request, descriptions, speakers, roster) : "";
}

Negotiation::Negotiation(Transport& transport, std::span<const Greeting> greetings, int& in_join)
    : transport_(transport), greetings_(greetings) {
  const std::vector<int> active = ranks_with(Presence::Active, greetings);
  const auto pending_of = [&](int rank) { return greetings[rank].pending; };
  std::uint64_t fresh = 0;
  for (const Greeting& greeting : greetings) fresh += greeting.fresh;

  // A rank that joins makes requests ready that are fresh nowhere.
  const int joined_before = in_join;
  in_join = transport.size - static_cast<int>(active.size());
  if (active.empty()) {
    leader_ = std::ranges::max_element(greetings, {}, &Greeting::pending) - greetings.begin();
  } else if (const int fewest = std::ranges::min(active, {}, pending_of);
             in_join != joined_before || pending_of(fewest) <= fresh) {
    leader_ = fewest;
  }
}

bool Negotiation::goes_along() const {
  return greetings_[transport_.rank].presence != Presence::Active && !wants_all_keys();
}

std::vector<std::uint64_t> Negotiation::propose(std::span<const std::uint64_t> own) {
  std::vector<std::uint64_t> keys;
  if (leader_ >= 0) {
    keys.resize(greetings_[leader_].pending);
    if (wants_all_keys()) std::ranges::copy(own, keys.begin());
    broadcast(transport_, stream_over(std::span(keys)), leader_);
  } else {
    std::vector<std::size_t> ends{0};
    for (const Greeting& greeting : greetings_) ends.push_back(ends.back() + greeting.fresh);
    keys.resize(ends.back());
    std::ranges::copy(own, keys.begin() + ends[transport_.rank]);
    std::vector<Stream> streams;
    for (int peer = 0; peer < transport_.size; ++peer) {
      streams.push_back(stream_over(std::span(keys).subspan(ends[peer], greetings_[peer].fresh)));
    }
    allgather(transport_, streams);
  }
  std::unordered_set<std::uint64_t> seen;
  std::erase_if(keys, [&](std::uint64_t key) { return !seen.insert(key).second; });
  return keys;
}

void Negotiation::count(std::vector<std::uint32_t>& votes) {
  allreduce(transport_, stream_over(std::span(votes)), DType::UInt32, {.op = ReduceOp::Min});
}

std::vector<std::string> allgather_text(Transport& transport, const std::string& text) {
  const std::uint64_t length = text.size();
  const auto lengths = allgather_values(transport, std::span(&length, 1));
  std::vector<std::string> texts(transport.size);
  std::vector<Stream> streams;
  for (int peer = 0; peer < transport.size; ++peer) {
    texts[peer] = peer == transport.rank ? text : std::string(lengths[peer], '\0');
    streams.push_back(stream_over(std::span(texts[peer])));
  }
  allgather(transport, streams);
  return texts;
}

}  // namespace distopt
