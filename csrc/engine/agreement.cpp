#include "engine/agreement.h"

#include <map>
#include <unordered_set>

#include "collectives/collectives.h"
#include "engine/values.h"

namespace distopt {

Summary read_headers(Inbox inbox, std::vector<Header>& headers) {
  headers.resize(inbox.size());
  Summary summary;
  const Header* first = nullptr;
  for (std::size_t peer = 0; peer < inbox.size(); ++peer) {
    Header& header = headers[peer];
    std::memcpy(&header, inbox[peer], sizeof header);
    summary.records |= header.records;
    summary.has_events |= header.has_events;
    if (header.presence == Presence::Joined) {
      ++summary.joined;
      continue;
    }
    if (!first) first = &header;
    if (header.presence == Presence::Left) {
      summary.verdict = Verdict::SomeoneLeft;
    } else if (header.key != first->key) {
      summary.verdict = std::max(summary.verdict, Verdict::RequestsDiffer);
    } else if (header.signature != first->signature) {
      summary.verdict = std::max(summary.verdict, Verdict::DetailsDiffer);
    }
    summary.tentative &= header.tentative;
    summary.totals.add(header.totals());
  }
  if (!first) summary.verdict = Verdict::AllJoined;
  return summary;
}

std::vector<int> ranks_with(Presence presence, std::span<const Header> headers) {
  std::vector<int> ranks;
  for (std::size_t peer = 0; peer < headers.size(); ++peer) {
    if (headers[peer].presence == presence) ranks.push_back(static_cast<int>(peer));
  }
  return ranks;
}

std::string find_mismatch(Transport& transport, const Request* request,
                          std::span<const Header> headers, const Group& group) {
  // One rank speaks for all that have its signature.
  std::map<std::uint64_t, int> first_with;
  std::vector<int> speakers(transport.size, kNoSpeaker);
  for (int peer = 0; peer < transport.size; ++peer) {
    if (headers[peer].presence == Presence::Joined) continue;
    speakers[peer] = first_with.try_emplace(headers[peer].signature, peer).first->second;
  }
  const bool speaks = speakers[transport.rank] == transport.rank;
  const auto descriptions = allgather_text(transport, speaks ? describe(*request, group) : "");
  return request ? explain_mismatch(*request, descriptions, speakers, group) : "";
}

Negotiation::Negotiation(Transport& transport, std::span<const Header> headers, int& in_join)
    : transport_(transport), headers_(headers) {
  const std::vector<int> active = ranks_with(Presence::Active, headers);
  const auto queued_on = [&](int rank) { return headers[rank].queued; };
  std::uint64_t fresh = 0;
  for (const Header& header : headers) fresh += header.fresh;

  // A rank that joins makes requests ready that are fresh nowhere.
  const int joined_before = in_join;
  in_join = transport.size - static_cast<int>(active.size());
  if (active.empty()) {
    leader_ = std::ranges::max_element(headers, {}, &Header::queued) - headers.begin();
  } else if (const int fewest = std::ranges::min(active, {}, queued_on);
             in_join != joined_before || queued_on(fewest) <= fresh) {
    leader_ = fewest;
  }
}

bool Negotiation::goes_along() const {
  return headers_[transport_.rank].presence != Presence::Active && !wants_all_keys();
}

std::vector<std::uint64_t> Negotiation::propose(std::span<const std::uint64_t> own) {
  std::vector<std::uint64_t> keys;
  if (leader_ >= 0) {
    keys.resize(headers_[leader_].queued);
    if (wants_all_keys()) std::ranges::copy(own, keys.begin());
    broadcast(transport_, stream_over(std::span(keys)), leader_);
  } else {
    std::vector<std::size_t> ends{0};
    for (const Header& header : headers_) ends.push_back(ends.back() + header.fresh);
    keys.resize(ends.back());
    std::ranges::copy(own, keys.begin() + ends[transport_.rank]);
    std::vector<Stream> streams;
    for (int peer = 0; peer < transport_.size; ++peer) {
      streams.push_back(stream_over(std::span(keys).subspan(ends[peer], headers_[peer].fresh)));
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
