// distopt/_core.pyi documents the names.
#include "bindings/checks.h"

#include <nanobind/stl/array.h>

#include <map>
#include <mutex>

#include "bindings/module.h"

namespace distopt::checks {
namespace {

enum Place { kFingerprint, kSquare, kAbstains, kDue };

// The sum of squares is exact in a double for 2^13 ranks. More would only look needlessly.
constexpr int kBits = 20;

struct Count {
  std::int64_t updates = 0;
  std::int64_t due_after = 0;
};

std::mutex mutex;
std::map<std::int64_t, Count> counts;

void postpone(std::int64_t check, int updates) {
  const std::lock_guard lock(mutex);
  Count& count = counts[check];
  count.due_after = count.updates + updates;
}

// Returns whether the check is due.
bool count_update(std::int64_t check) {
  const std::lock_guard lock(mutex);
  Count& count = counts[check];
  return ++count.updates > count.due_after;
}

std::int64_t updates_of(std::int64_t check) {
  const std::lock_guard lock(mutex);
  return counts[check].updates;
}

void forget(std::int64_t check) {
  const std::lock_guard lock(mutex);
  counts.erase(check);
}

}  // namespace

Sums sums_of(std::int64_t check, std::uint64_t fingerprint, bool abstains) {
  const double part = fingerprint >> (64 - kBits);
  Sums sums{};
  sums[kFingerprint] = part;
  sums[kSquare] = part * part;
  sums[kAbstains] = abstains;
  sums[kDue] = !abstains && count_update(check);
  return sums;
}

bool is_due(const Sums& own) { return own[kDue] > 0; }

bool needs_look(const Sums& sum, int ranks) {
  // Numbers are all equal just when the mean of their squares is the square of their mean.
  const double mean = sum[kFingerprint] / ranks;
  const bool is_whole = mean == static_cast<std::int64_t>(mean);
  const bool are_equal = is_whole && mean * mean * ranks == sum[kSquare];
  return sum[kAbstains] == 0 && (is_due(sum) || !are_equal);
}

}  // namespace distopt::checks

namespace distopt::python {

void bind_checks(nanobind::module_& module) {
  module.def("postpone_check", checks::postpone);
  module.def("forget_check", checks::forget);
  module.def("check_updates", checks::updates_of);
  module.def("sums_for_check", checks::sums_of);
  module.def("check_is_due", checks::is_due);
  module.def("check_needs_look", checks::needs_look);
}

}  // namespace distopt::python
