#include "engine/straggling.h"

#include <algorithm>

namespace distopt {

std::optional<Straggling::Loss> Straggling::observe(const Interval& interval) {
  if (!before_) {
    begin_slice(interval);
    return {};
  }
  others_blocked_ += interval.others_blocked;
  // A rank may be late at only one request of each step, so a slice lasts until one comes again.
  auto is_seen = keys_[interval.key % keys_.size()];
  holds_a_step_ |= is_seen;
  is_seen = true;
  const Seconds length = interval.end - before_->end;
  if (length < shortest_slice_ || !holds_a_step_) return {};

  const Seconds own_blocked = interval.own_total - before_->own_total;
  slices_[count_++ % kSlices] = {others_blocked_ - own_blocked, length};
  begin_slice(interval);
  if (count_ < kSlices || std::ranges::count_if(slices_, &Loss::is_late) < kLateSlices) return {};
  Loss total;
  for (const Loss& slice : slices_) {
    total.lost += slice.lost;
    total.of += slice.of;
  }
  return total.is_late() ? std::optional(total) : std::nullopt;
}

void Straggling::begin_slice(const Interval& before) {
  before_ = before;
  others_blocked_ = {};
  keys_.reset().set(before.key % keys_.size());
  holds_a_step_ = false;
}

}  // namespace distopt
