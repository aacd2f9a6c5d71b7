// Each rank owns a ring of outboxes in the segment, and two counters: the steps that it has posted
// and the steps that it has released. Only the owner writes them, so there are no locks. Others
// read an outbox where it lies, once `posted` covers it; the owner reuses it once everyone's
// `released` does. The outboxes are small enough to stay in cache.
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
constexpr std::size_t kPage = 4096;
static_assert(kRing >= kStepsInFlight && (kRing & (kRing - 1)) == 0,
              "the counters wrap around, so the ring must divide 2^32");

// Two cache lines each, because processors fetch lines in pairs.
struct alignas(2 * kCacheLine) Counter {
  std::atomic<std::uint32_t> steps;
  std::atomic<std::uint32_t> sleepers;

  bool reached(std::uint32_t target) const {
    return static_cast<std::int32_t>(steps.load() - target) >= 0;
  }

  void advance_to(std::uint32_t value) {
    steps.store(value);
    if (sleepers.load()) syscall(SYS_futex, &steps, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  void sleep_unless_reached(std::uint32_t target) {
    const timespec limit{0, std::chrono::nanoseconds(Waiter::kLongestSleep).count()};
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

std::size_t piece_bytes_for(int size) {
  return std::max(kOutboxBytes / size / kCacheLine * kCacheLine, kSmallestPiece);
}

std::size_t counter_bytes_for(int size) {
  return (size * sizeof(Progress) + kPage - 1) / kPage * kPage;
}

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::shared_ptr<std::byte> segment, int rank, int size, bool crowded)
      : Transport(rank, size, piece_bytes_for(size), crowded),
        segment_(std::move(segment)),
        progress_(reinterpret_cast<Progress*>(segment_.get())),
        outboxes_(segment_.get() + counter_bytes_for(size)),
        inbox_(size) {}

  // Unread bytes cost nothing here.
  std::size_t greeting_bytes() const override { return piece_bytes; }

  std::byte* outbox() override {
    wait_for_all(&Progress::released, posted_ - kRing + 1);
    return outbox_of(rank, posted_);
  }

  void share(Sizes) override { post(0); }
  void scatter(Sizes, Sizes) override { post(rank * piece_bytes); }

  Inbox receive() override {
    wait_for_all(&Progress::posted, released_ + 1);
    for (int peer = 0; peer < size; ++peer) {
      inbox_[peer] = outbox_of(peer, released_) + read_offsets_[released_ % kRing];
    }
    return inbox_;
  }

  void release() override { progress_[rank].released.advance_to(++released_); }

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
  std::byte* outbox_of(int owner, std::uint32_t step) const {
    return outboxes_ + (owner * kRing + step % kRing) * outbox_bytes();
  }

  void post(std::size_t read_offset) {
    read_offsets_[posted_ % kRing] = read_offset;
    progress_[rank].posted.advance_to(++posted_);
  }

  void wait_for_all(Counter Progress::* which, std::uint32_t target) {
    int peer = 0;
    waiter.until(
        [&] {
          while (peer < size && (progress_[peer].*which).reached(target)) ++peer;
          return peer == size;
        },
        [&](Clock::duration) { (progress_[peer].*which).sleep_unless_reached(target); });
  }

  std::shared_ptr<std::byte> segment_;
  Progress* progress_;
  std::byte* outboxes_;
  std::vector<const std::byte*> inbox_;
  std::size_t read_offsets_[kRing] = {};
  std::uint32_t posted_ = 0;
  std::uint32_t released_ = 0;
};

}  // namespace

std::size_t shared_segment_bytes(int size) {
  return counter_bytes_for(size) + piece_bytes_for(size) * size * kRing * size;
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
                                                        int rank, int size, bool crowded) {
  return std::make_unique<SharedMemoryTransport>(std::move(segment), rank, size, crowded);
}

}  // namespace distopt
