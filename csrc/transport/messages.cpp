// scatter() sends each piece straight to its rank.
//
// share() takes ceil(log2 N) stages (Bruck's allgather). A rank lays the messages out from its own
// onwards: rank, rank + 1, ... modulo N. Once it holds d of them, it passes them to rank - d and
// gets the next d from rank + d. Empty transfers are skipped, so with one sender this is a binomial
// tree.
//
// The network only ever sees this transport's own buffers, never a caller's tensor, so a wait can
// be given up without leaving MPI a dangling pointer.
#include "transport/messages.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>
#include <vector>

#include "transport/hierarchy.h"

namespace distopt {
namespace {

constexpr std::size_t kHeaderBytes = 2 * kCacheLine;

struct FreeAligned {
  void operator()(std::byte* data) const { operator delete(data, std::align_val_t{kCacheLine}); }
};
using Buffer = std::unique_ptr<std::byte, FreeAligned>;

Buffer allocate(std::size_t bytes) {
  Buffer buffer(static_cast<std::byte*>(operator new(bytes, std::align_val_t{kCacheLine})));
  std::memset(buffer.get(), 0, bytes);
  return buffer;
}

// Tickets that are awaited in the order in which they were added.
class Tickets {
 public:
  void add(Network::Ticket ticket) { tickets_.push_back(ticket); }
  std::size_t size() const { return tickets_.size(); }

  std::size_t count_finished(Network& network) {
    while (finished_ < size() && network.finished(tickets_[finished_])) ++finished_;
    return finished_;
  }
  bool all_finished(Network& network) { return count_finished(network) == size(); }

  void cancel_receives(Network& network) {
    while (finished_ < size()) network.cancel_receive(tickets_[finished_++]);
  }

  void clear() {
    tickets_.clear();
    finished_ = 0;
  }

 private:
  std::vector<Network::Ticket> tickets_;
  std::size_t finished_ = 0;
};

struct Step {
  struct Forward {
    int peer;
    std::size_t bytes;
    std::size_t receives_needed;
  };

  Buffer outbox;
  Buffer received;
  std::vector<const std::byte*> inbox;
  int tag = 0;
  Tickets receives;
  Tickets sends;
  std::vector<Forward> forwards;  // the stages of share()

  // Returns whether the step is complete. Its sends count too: MPI may need this rank's calls to
  // finish them.
  bool advance(Network& network) {
    const std::size_t arrived = receives.count_finished(network);
    while (sends.size() < forwards.size() && forwards[sends.size()].receives_needed <= arrived) {
      const Forward& forward = forwards[sends.size()];
      sends.add(network.send(received.get(), forward.bytes, forward.peer, tag));
    }
    return arrived == receives.size() && sends.all_finished(network);
  }
};

class Messages final : public MessageTransport {
 public:
  Messages(std::shared_ptr<Network> network, int rank, Channel channel,
           std::shared_ptr<Waiter> waiter)
      : MessageTransport(rank, channel.members.size(), channel.piece_bytes, std::move(waiter)),
        network_(std::move(network)),
        members_(std::move(channel.members)),
        first_tag_(channel.first_tag),
        steps_(channel.steps_in_flight),
        offsets_(size + 1) {
    for (Step& step : steps_) {
      step.outbox = allocate(outbox_bytes());
      step.received = allocate(outbox_bytes());
      step.inbox.resize(size);
    }
  }

  std::size_t header_bytes() const override { return kHeaderBytes; }

  std::byte* outbox() override { return step_at(posted_).outbox.get(); }

  void share(Sizes sizes) override {
    Step& step = begin_step();
    for (int i = 0; i < size; ++i) {
      step.inbox[after(i)] = step.received.get() + offsets_[i];
      offsets_[i + 1] = offsets_[i] + sizes[after(i)];
    }
    std::memcpy(step.received.get(), step.outbox.get(), sizes[rank]);
    for (int held = 1; held < size; held *= 2) {
      const int moved = std::min(held, size - held);
      if (offsets_[moved]) {
        step.forwards.push_back({members_[before(held)], offsets_[moved], step.receives.size()});
      }
      if (const std::size_t bytes = offsets_[held + moved] - offsets_[held]) {
        step.receives.add(network_->receive(step.received.get() + offsets_[held], bytes,
                                            members_[after(held)], step.tag));
      }
    }
    step.advance(*network_);
  }

  void scatter(Sizes sent, Sizes received) override { exchange(sent, received, piece_bytes); }
  void multicast(Sizes sent, Sizes received) override { exchange(sent, received, 0); }

  void advance() override {
    for (auto number = released_; number < posted_; ++number) step_at(number).advance(*network_);
  }

  Inbox receive() override {
    waiter.until([&] {
      for (auto later = released_ + 1; later < posted_; ++later) step_at(later).advance(*network_);
      return step_at(released_).advance(*network_);
    });
    return step_at(released_).inbox;
  }

  void release() override { ++released_; }

  // Each rank tells log2 N others, so the news reaches all in log2 N hops.
  void pause() override {
    for (int distance = 1; distance < size; distance *= 2) {
      awaited_resumes_.push_back(
          network_->receive(&nothing_, 0, members_[before(distance)], kResumeTag));
    }
  }

  bool resumed_elsewhere() override {
    return std::erase_if(awaited_resumes_, [&](auto ticket) { return network_->finished(ticket); });
  }

  void resume() override {
    Tickets tickets;
    for (int distance = 1; distance < size; distance *= 2) {
      tickets.add(network_->send(&nothing_, 0, members_[after(distance)], kResumeTag));
    }
    for (Network::Ticket ticket : awaited_resumes_) tickets.add(ticket);
    awaited_resumes_.clear();
    waiter.until([&] { return tickets.all_finished(*network_); });
  }

  bool withdraw() override {
    for (const auto ticket : std::exchange(awaited_resumes_, {})) network_->cancel_receive(ticket);
    bool all_have_left = true;
    for (Step& step : steps_) {
      step.receives.cancel_receives(*network_);
      all_have_left &= step.sends.all_finished(*network_);
    }
    if (hierarchy) all_have_left &= hierarchy->local->withdraw();
    if (hierarchy && hierarchy->rail) all_have_left &= hierarchy->rail->withdraw();
    return all_have_left;
  }

 private:
  int after(int distance) const { return (rank + distance) % size; }
  int before(int distance) const { return (rank + size - distance) % size; }
  Step& step_at(std::uint64_t number) { return steps_[number % steps_.size()]; }

  Step& begin_step() {
    Step& step = step_at(posted_);
    step.tag = first_tag_ + static_cast<int>(posted_++ % kStepTags);
    step.receives.clear();
    step.sends.clear();
    step.forwards.clear();
    return step;
  }

  // The pieces lie `stride` bytes apart in the outbox.
  void exchange(Sizes sent, Sizes received, std::size_t stride) {
    Step& step = begin_step();
    step.inbox[rank] = step.outbox.get() + rank * stride;
    for (int distance = 1; distance < size; ++distance) {
      const int peer = before(distance);
      std::byte* place = step.received.get() + peer * piece_bytes;
      step.inbox[peer] = place;
      if (!received[peer]) continue;
      step.receives.add(network_->receive(place, received[peer], members_[peer], step.tag));
    }
    for (int distance = 1; distance < size; ++distance) {
      const int peer = after(distance);
      const std::byte* piece = step.outbox.get() + peer * stride;
      if (sent[peer]) step.sends.add(network_->send(piece, sent[peer], members_[peer], step.tag));
    }
  }

  std::shared_ptr<Network> network_;
  std::vector<int> members_;
  int first_tag_;
  std::vector<Step> steps_;
  std::vector<std::size_t> offsets_;
  std::vector<Network::Ticket> awaited_resumes_;
  std::byte nothing_{};
  std::uint64_t posted_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace

std::unique_ptr<MessageTransport> make_message_transport(std::shared_ptr<Network> network, int rank,
                                                         Channel channel,
                                                         std::shared_ptr<Waiter> waiter) {
  const int own = std::ranges::find(channel.members, rank) - channel.members.begin();
  return std::make_unique<Messages>(std::move(network), own, std::move(channel), std::move(waiter));
}

}  // namespace distopt
