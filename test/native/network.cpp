// A network within one process. As MPI may, it touches the buffers only when a rank polls, and
// completes a large send only once it is received.
#include <cstring>
#include <list>
#include <map>

#include "harness.h"

namespace distopt::test {
namespace {

constexpr std::size_t kEagerBytes = 4096;

struct Message {
  Network::Ticket ticket;
  int sender, receiver, tag;
  std::byte* data;
  std::size_t bytes;
  std::vector<std::byte> eager_copy;
};

struct Switchboard {
  std::mutex mutex;
  std::list<Message> sends, receives;
  std::map<Network::Ticket, bool> finished;
  Network::Ticket next_ticket = 0;

  void deliver_to(int rank) {
    receives.remove_if([&](const Message& wanted) {
      const auto sent = std::ranges::find_if(sends, [&](const Message& offer) {
        return offer.receiver == rank && wanted.receiver == rank && offer.tag == wanted.tag &&
               (wanted.sender == offer.sender || wanted.sender == Network::kAnyone);
      });
      if (sent == sends.end()) return false;
      check(sent->bytes <= wanted.bytes);
      if (sent->bytes) std::memcpy(wanted.data, sent->data, sent->bytes);
      if (sent->bytes > kEagerBytes) finished.at(sent->ticket) = true;
      finished.at(wanted.ticket) = true;
      sends.erase(sent);
      return true;
    });
  }
};

class LocalNetwork final : public Network {
 public:
  LocalNetwork(std::shared_ptr<Switchboard> board, int rank)
      : board_(std::move(board)), rank_(rank) {}

  Ticket send(const void* data, std::size_t bytes, int peer, int tag) override {
    const std::lock_guard lock(board_->mutex);
    Message& message = add(board_->sends, rank_, peer, tag, const_cast<void*>(data), bytes);
    if (bytes <= kEagerBytes) {
      message.eager_copy.assign(message.data, message.data + bytes);
      message.data = message.eager_copy.data();
      board_->finished[message.ticket] = true;
    }
    return message.ticket;
  }

  Ticket receive(void* data, std::size_t bytes, int peer, int tag) override {
    const std::lock_guard lock(board_->mutex);
    return add(board_->receives, peer, rank_, tag, data, bytes).ticket;
  }

  bool finished(Ticket ticket) override {
    const std::lock_guard lock(board_->mutex);
    board_->deliver_to(rank_);
    check(board_->finished.contains(ticket));  // not spent
    return board_->finished[ticket] && board_->finished.erase(ticket);
  }

  void abort(int) override { std::abort(); }

  void cancel_receive(Ticket ticket) override {
    const std::lock_guard lock(board_->mutex);
    check(board_->finished.erase(ticket));
    board_->receives.remove_if([&](const Message& wanted) { return wanted.ticket == ticket; });
  }

 private:
  Message& add(std::list<Message>& list, int from, int to, int tag, void* data, std::size_t bytes) {
    const Ticket ticket = ++board_->next_ticket;
    board_->finished[ticket] = false;
    list.push_back({ticket, from, to, tag, static_cast<std::byte*>(data), bytes, {}});
    return list.back();
  }

  std::shared_ptr<Switchboard> board_;
  int rank_;
};

}  // namespace

std::vector<std::shared_ptr<Network>> make_networks(int size) {
  const auto board = std::make_shared<Switchboard>();
  std::vector<std::shared_ptr<Network>> networks;
  for (int rank = 0; rank < size; ++rank) {
    networks.push_back(std::make_shared<LocalNetwork>(board, rank));
  }
  return networks;
}

}  // namespace distopt::test
