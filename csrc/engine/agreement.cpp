#include "engine/agreement.h"

#include <map>
#include <unordered_map>

#include "collectives/collectives.h"
#include "engine/wording.h"

namespace distopt {
namespace {

template <class T>
Stream stream_over(std::span<T> values) {
  Stream stream;
  std::byte* data = reinterpret_cast<std::byte*>(values.data());
  stream.append(data, data, values.size_bytes());
  return stream;
}

}  // namespace

Verdict read_greetings(Inbox inbox, std::vector<Greeting>& greetings) {
  greetings.resize(inbox.size());
  Verdict verdict = Verdict::Agreed;
  for (std::size_t peer = 0; peer < inbox.size(); ++peer) {
    Greeting& greeting = greetings[peer];
    std::memcpy(&greeting, inbox[peer], sizeof greeting);
    if (greeting.presence == Presence::Left) {
      verdict = Verdict::SomeoneLeft;
    } else if (greeting.key != greetings[0].key) {
      verdict = std::max(verdict, Verdict::RequestsDiffer);
    } else if (greeting.signature != greetings[0].signature) {
      verdict = std::max(verdict, Verdict::DetailsDiffer);
    }
  }
  return verdict;
}

std::string find_mismatch(Transport& transport, const Request& request,
                          std::span<const Greeting> greetings) {
  // One rank speaks for all that have its signature.
  std::map<std::uint64_t, int> first_with;
  std::vector<int> speakers;
  for (int peer = 0; peer < transport.size; ++peer) {
    speakers.push_back(first_with.try_emplace(greetings[peer].signature, peer).first->second);
  }
  const bool speaks = speakers[transport.rank] == transport.rank;
  return explain_mismatch(request, allgather_text(transport, speaks ? describe(request) : ""),
                          speakers);
}

Order negotiate(Transport& transport, std::span<const Greeting> greetings,
                std::span<const std::uint64_t> keys, bool blocked) {
  const int leader =
      std::ranges::min_element(greetings, {}, &Greeting::pending) - greetings.begin();
  std::uint64_t count = keys.size();  // it may have grown since the greeting
  broadcast(transport, stream_over(std::span(&count, 1)), leader);
  std::vector<std::uint64_t> proposed(count);
  if (transport.rank == leader) std::ranges::copy(keys, proposed.begin());
  broadcast(transport, stream_over(std::span(proposed)), leader);

  // The k-th use of a key matches the k-th here, so each list is kept with its oldest use last.
  std::unordered_map<std::uint64_t, std::vector<std::size_t>> uses;
  for (const std::uint64_t key : proposed) uses.try_emplace(key);
  for (std::size_t index = keys.size(); index--;) {
    if (const auto found = uses.find(keys[index]); found != uses.end()) {
      found->second.push_back(index);
    }
  }
  std::vector<std::size_t> matches(count);
  std::vector<std::uint8_t> votes(count + 1);
  for (std::size_t i = 0; i < count; ++i) {
    std::vector<std::size_t>& unmatched = uses[proposed[i]];
    if (unmatched.empty()) continue;
    votes[i] = 1;
    matches[i] = unmatched.back();
    unmatched.pop_back();
  }
  votes.back() = blocked;
  allreduce(transport, stream_over(std::span(votes)), DType::UInt8, {.op = ReduceOp::Min});

  Order order{.ready = {}, .all_blocked = votes.back() != 0};
  for (std::size_t i = 0; i < count; ++i) {
    if (votes[i]) order.ready.push_back(matches[i]);
  }
  return order;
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
