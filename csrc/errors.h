// The failures that the core reports. The bindings map each to the Python class of the same role.
#pragma once

#include <stdexcept>

namespace distopt {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Ranks disagree on a collective. No tensor was written, and the job can go on.
struct MismatchError : Error {
  using Error::Error;
};

// A deadline passed. The world is unusable afterwards.
struct StallError : Error {
  using Error::Error;
};

// A rank has vanished. The world is unusable afterwards.
struct LostError : Error {
  using Error::Error;
};

// A signal ended some rank's wait. The world is unusable afterwards, but nothing has gone wrong.
struct InterruptionError : Error {
  using Error::Error;
};

}  // namespace distopt
