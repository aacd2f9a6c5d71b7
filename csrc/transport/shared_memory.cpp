// Each rank owns a ring of outboxes in the segment, and two counters: the steps that it has posted
// and the steps that it has released. Only the owner writes them, so there are no locks. Others
// read an outbox where it lies, once `posted` covers it; the owner reuses it once everyone's
// `released` does. The outboxes are small enough to stay in cache.
//
// What costs time is moving cache lines between cores. A reply therefore overwrites the pieces that
// it answers: a core writes only lines that it has just read, and so already holds. That halves the
// traffic between caches, and doubles the speed of an allreduce.
#include "transport/shared_memory.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "errors.h"

namespace distopt {
namespace {

constexpr std::uint32_t kRing = 4;
constexpr std::size_t kOutboxBytes = 128 << 10;
constexpr std::size_t kSmallestPiece = 4 << 10;
constexpr std::size_t kPrefetchedBytes = 2 << 10;
constexpr std::size_t kPage = 4096;
static_assert(kRing >= kStepsInFlight && (kRing & (kRing - 1)) == 0,
              "the counters wrap around, so the ring must divide 2^32");

bool covers(std::uint32_t steps, std::uint32_t target) {
  return static_cast<std::int32_t>(steps - target) >= 0;
}

void prefetch_for_writing(const std::byte* address) {
#if defined(__x86_64__)
  asm("prefetchw %0" : : "m"(*address));  // for baseline x86-64 the builtin would only read
#else
  __builtin_prefetch(address, 1);
#endif
}

// Two cache lines each, because processors fetch lines in pairs.
struct alignas(2 * kCacheLine) Counter {
  std::atomic<std::uint32_t> steps;
  std::atomic<std::uint32_t> sleepers;
  // In `posted`: a recent value of `released`, which saves most readers fetching a second line.
  std::atomic<std::uint32_t> released_hint;

  bool reached(std::uint32_t target) const { return covers(steps.load(), target); }

  void advance_to(std::uint32_t value) {
    steps.store(value);
    if (sleepers.load()) syscall(SYS_futex, &steps, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  void sleep_unless_reached(std::uint32_t target, std::chrono::nanoseconds longest) {
    const timespec limit{0, longest.count()};
    sleepers.fetch_add(1);
    const std::uint32_t seen = steps.load();
    if (!reached(target)) syscall(SYS_futex, &steps, FUTEX_WAIT, seen, &limit, nullptr, 0);
    sleepers.fetch_sub(1);
  }
};

struct Progress {
  Counter posted;
  Counter released;
};

std::size_t counter_bytes_for(int size) {
  return (size * sizeof(Progress) + kPage - 1) / kPage * kPage;
}

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::shared_ptr<std::byte> segment, int rank, int size,
                        std::shared_ptr<Waiter> waiter)
      : Transport(rank, size, shared_piece_bytes(size), std::move(waiter)),
        segment_(std::move(segment)),
        progress_(reinterpret_cast<Progress*>(segment_.get())),
        outboxes_(segment_.get() + counter_bytes_for(size)),
        inbox_(size) {}

  // Unread bytes cost nothing here.
  std::size_t header_bytes() const override { return piece_bytes; }

  std::byte* outbox() override {
    const std::uint32_t last_use = free_after_[next_slot_];
    if (!covers(released_by_all_, last_use)) wait_for_all(&Progress::released, last_use);
    return outbox_of(rank, next_slot_);
  }

  void share(Sizes) override { post_outbox(0); }
  void scatter(Sizes, Sizes) override { post_outbox(rank * piece_bytes); }

  Inbox receive() override {
    wait_for_all(&Progress::posted, released_ + 1);
    const Step& step = oldest_step();
    released_by_all_ = released_;
    for (int peer = 0; peer < size; ++peer) {
      inbox_[peer] = step.is_reply ? outbox_of(rank, step.slot) + peer * piece_bytes
                                   : outbox_of(peer, step.slot) + step.read_offset;
      const std::uint32_t hint = progress_[peer].posted.released_hint.load();
      if (peer != rank && !covers(hint, released_by_all_)) released_by_all_ = hint;
    }
    return inbox_;
  }

  // A small step's time is that of its cache misses, so they should overlap with the wait and with
  // each other.
  Inbox receive_small(std::size_t bytes) override {
    bytes = std::min(bytes, kPrefetchedBytes);
    if (covers(released_by_all_, free_after_[next_slot_])) {
      for (std::size_t at = 0; at < bytes; at += kCacheLine) {
        prefetch_for_writing(outbox_of(rank, next_slot_) + at);
      }
    }
    const Inbox inbox = receive();
    for (const std::byte* message : inbox) {
      for (std::size_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(message + at);
    }
    return inbox;
  }

  void release() override { progress_[rank].released.advance_to(++released_); }

  std::byte* reply_box() override { return piece_from((rank + 1) % size); }

  void reply(Sizes sizes) override {
    for (int distance = 2; distance < size; ++distance) {
      std::memcpy(piece_from((rank + distance) % size), reply_box(), sizes[rank]);
    }
    const std::uint32_t slot = oldest_step().slot;
    release();
    post({.slot = slot, .read_offset = 0, .is_reply = true});
  }

  // A rank that resumes posts its next step, which the others can see.
  void pause() override {}
  void resume() override {}
  bool resumed_elsewhere() override {
    for (int peer = 0; peer < size; ++peer) {
      if (progress_[peer].posted.reached(posted_ + 1)) return true;
    }
    return false;
  }

 private:
  struct Step {
    std::uint32_t slot;  // in every rank's ring
    std::size_t read_offset;
    bool is_reply;
  };

  const Step& oldest_step() const { return steps_[released_ % kRing]; }

  std::byte* outbox_of(int owner, std::uint32_t slot) const {
    return outboxes_ + (owner * kRing + slot) * outbox_bytes();
  }

  std::byte* piece_from(int peer) const {
    return outbox_of(peer, oldest_step().slot) + rank * piece_bytes;
  }

  void post_outbox(std::size_t read_offset) {
    post({.slot = next_slot_, .read_offset = read_offset, .is_reply = false});
    free_after_[next_slot_] = posted_;
    next_slot_ = (next_slot_ + 1) % kRing;
  }

  void post(Step step) {
    steps_[posted_ % kRing] = step;
    progress_[rank].posted.released_hint.store(released_, std::memory_order_release);
    progress_[rank].posted.advance_to(++posted_);
  }

  void wait_for_all(Counter Progress::* which, std::uint32_t target) {
    int peer = 0;
    waiter.until(
        [&] {
          while (peer < size && (progress_[peer].*which).reached(target)) ++peer;
          return peer == size;
        },
        [&](Clock::duration hint) {
          (progress_[peer].*which)
              .sleep_unless_reached(target, waiter.meanwhile ? hint : Waiter::kLongestSleep);
        });
  }

  std::shared_ptr<std::byte> segment_;
  Progress* progress_;
  std::byte* outboxes_;
  std::vector<const std::byte*> inbox_;
  Step steps_[kRing] = {};
  std::uint32_t free_after_[kRing] = {};  // by slot: the steps that all must release before reuse
  std::uint32_t next_slot_ = 0;
  std::uint32_t released_by_all_ = 0;  // at least
  std::uint32_t posted_ = 0;
  std::uint32_t released_ = 0;
};

}  // namespace

std::size_t shared_piece_bytes(int size) {
  return std::max(kOutboxBytes / size / kCacheLine * kCacheLine, kSmallestPiece);
}

std::size_t shared_segment_bytes(int size) {
  return counter_bytes_for(size) + shared_piece_bytes(size) * size * kRing * size;
}

std::shared_ptr<std::byte> map_shared_segment(int fd, int size) {
  const std::size_t bytes = shared_segment_bytes(size);
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_POPULATE;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (address == MAP_FAILED) {
    throw Error("cannot map " + std::to_string(bytes) + " bytes: " + std::strerror(errno));
  }
  return {static_cast<std::byte*>(address), [bytes](std::byte* start) { munmap(start, bytes); }};
}

std::unique_ptr<Transport> make_shared_memory_transport(std::shared_ptr<std::byte> segment,
                                                        int rank, int size,
                                                        std::shared_ptr<Waiter> waiter) {
  return std::make_unique<SharedMemoryTransport>(std::move(segment), rank, size, std::move(waiter));
}

}  // namespace distopt
