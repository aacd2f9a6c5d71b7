#include "collectives/stream.h"

#include <bit>

#include "kernels/conversions.h"

namespace distopt {

Stream::Stream(const Rounding& rounding)
    : rounding_(rounding),
      shift_(std::countr_zero(size_of(rounding.stored) / size_of(rounding.wire))) {}

void Stream::append_part(const Stream& other, std::size_t begin, std::size_t limit) {
  rounding_ = other.rounding_;
  shift_ = other.shift_;
  other.for_each(begin, other.bytes_at(begin, limit),
                 [this](const std::byte* in, std::byte* out, std::size_t, std::size_t n) {
                   append(in, out, n << shift_);
                 });
}

Stream Stream::results() const {
  Stream changed = *this;
  for (Run& run : changed.runs_) run.in = run.out;
  return changed;
}

Stream Stream::without_results() const {
  Stream changed = *this;
  for (Run& run : changed.runs_) run.out = nullptr;
  return changed;
}

void Stream::narrow(const std::byte* in, std::byte* to, std::size_t bytes) const {
  const auto& [stored, wire, before, after] = rounding_;
  conversions().narrow({stored, wire, in, to, bytes / size_of(wire), before});
}

void Stream::widen(const std::byte* from, std::byte* out, std::size_t bytes) const {
  const auto& [stored, wire, before, after] = rounding_;
  conversions().widen({stored, wire, from, out, bytes / size_of(wire), after});
}

}  // namespace distopt
