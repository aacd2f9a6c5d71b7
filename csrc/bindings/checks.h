// The replica's check in Keras and TensorFlow, as far as every update runs it.
//
// A fingerprint rides in the sums of the gradients' exchange. Python looks at the whole replica
// only if fingerprints differ, or some rank's check is due: see distopt/traced/checks.py.
#pragma once

#include <cstdint>

#include "collectives/collectives.h"

namespace distopt::checks {

// Counts an update of the check with this number. If any rank `abstains`, none looks.
Sums sums_of(std::int64_t check, std::uint64_t fingerprint, bool abstains);

// Takes one rank's terms of the sums.
bool is_due(const Sums& own);

// Takes the sums over `ranks` ranks, so all get the same answer.
bool needs_look(const Sums& sum, int ranks);

}  // namespace distopt::checks
