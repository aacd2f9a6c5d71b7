// Decides whether this rank has been holding up the others for a long time.
//
// All ranks of a group keep one pace, so what the others spend blocked beyond this rank's own time
// is lost to it. That is summed in *slices* of time, and the rank is slow if it is late in nearly
// all of the latest. A pause to evaluate or save falls into one slice, however long it is, and
// noise that all ranks share makes none late that often.
#pragma once

#include <array>
#include <bitset>
#include <optional>

#include "engine/watchdog.h"

namespace distopt {

class Straggling {
 public:
  static constexpr int kSlices = 60, kLateSlices = 50;
  static constexpr double kLateShare = 0.1;  // of a slice, and of all together

  // The time from the end of one request to the end of the next.
  struct Interval {
    Clock::time_point end;
    std::uint64_t key;
    Seconds others_blocked;  // their mean, in this group
    // Since the start, and in any group: a rank that was itself held up is not the cause.
    Seconds own_total;
  };

  struct Loss {
    Seconds lost{}, of{};

    bool is_late() const { return lost > kLateShare * of; }
  };

  // `patience` is the shortest time that counts as long.
  explicit Straggling(Seconds patience) : shortest_slice_(patience / kSlices) {}

  // Returns what each of the others has lost, if this ends a slice and the rank is slow.
  std::optional<Loss> observe(const Interval& interval);

 private:
  void begin_slice(const Interval& before);

  Seconds shortest_slice_;
  std::array<Loss, kSlices> slices_;  // a ring
  std::uint64_t count_ = 0;

  // The open slice.
  std::optional<Interval> before_;
  Seconds others_blocked_{};
  std::bitset<4096> keys_;
  bool holds_a_step_ = false;
};

}  // namespace distopt
