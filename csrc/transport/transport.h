// How bytes get from rank to rank. Every collective is written once, over this interface.
//
// Ranks move in steps, all in the same sequence. In a step a rank fills its outbox and posts it
// with share() or scatter(); later it calls receive(), reads what the others posted in that step,
// and calls release(). Up to kStepsInFlight steps may be posted and not yet released, and they are
// received in order. Memory use is therefore fixed, whatever the size of the tensors.
//
// One thread at a time uses a transport.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "transport/waiter.h"

namespace distopt {

inline constexpr int kStepsInFlight = 4;
inline constexpr std::size_t kCacheLine = 64;

using Sizes = std::span<const std::size_t>;       // bytes, by rank
using Inbox = std::span<const std::byte* const>;  // messages, by sender

struct Hierarchy;

class Transport {
  const std::shared_ptr<Waiter> shared_waiter_;

 public:
  Transport(int rank, int size, std::size_t piece_bytes, std::shared_ptr<Waiter> waiter)
      : shared_waiter_(std::move(waiter)),
        rank(rank),
        size(size),
        piece_bytes(piece_bytes),
        waiter(*shared_waiter_) {}
  virtual ~Transport() = default;

  const int rank;
  const int size;
  const std::size_t piece_bytes;  // an outbox holds one piece per rank
  Waiter& waiter;                 // also that of the hierarchy's transports

  // Where the ranks span hosts: a second way between them, which uses the network less.
  std::shared_ptr<Hierarchy> hierarchy;

  std::size_t outbox_bytes() const { return piece_bytes * size; }

  // The bytes that every rank shares in a step whose content is not agreed on yet.
  virtual std::size_t header_bytes() const = 0;

  // Where to write the next step.
  virtual std::byte* outbox() = 0;

  // Rank r gives the first sizes[r] bytes of its outbox to all. They total outbox_bytes() at most.
  virtual void share(Sizes sizes) = 0;

  // receive() for a step of share(), where about `bytes` of each message will be read, and as many
  // are likely to be sent next.
  virtual Inbox receive_small(std::size_t /*bytes*/) { return receive(); }

  // Gives the first sent[r] bytes of piece r to rank r, which gives received[r] bytes in return.
  virtual void scatter(Sizes sent, Sizes received) = 0;

  // Waits for the oldest step. Its messages, this rank's own included, are valid until release().
  virtual Inbox receive() = 0;
  virtual void release() = 0;

  // The answer to a scatter(), where that is the oldest step and has been received: reply()
  // releases it, and shares the sizes[r] bytes that rank r wrote to reply_box(). That may be the
  // very memory of a received message, so read each element before writing it. A reply's inbox
  // lacks this rank's own message. Until it is released, the scatter's outbox is in use, as one of
  // at most kStepsInFlight.
  virtual std::byte* reply_box() { return outbox(); }
  virtual void reply(Sizes sizes) {
    release();
    share(sizes);
  }

  // When no rank can go on, all pause() between two steps. One that has news calls resume(), which
  // the others notice through resumed_elsewhere(); they then call resume() too.
  virtual void pause() = 0;
  virtual bool resumed_elsewhere() = 0;
  virtual void resume() = 0;

  // After a failure, so that MPI can be finalised: cancels the receives, and returns whether all
  // that was sent has left. Call it until then, while the other ranks discard what reaches them.
  virtual bool withdraw() { return true; }
};

}  // namespace distopt
