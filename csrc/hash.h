// A hash that is the same on every host and build, which std::hash is not.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace distopt {

class Hash {
 public:
  void add(std::uint64_t word) {
    state_ = (state_ ^ word) * 0x9e3779b97f4a7c15;
    state_ ^= state_ >> 29;
  }
  void add_real(double number) { add(std::bit_cast<std::uint64_t>(number)); }
  void add_text(std::string_view text) {
    add(text.size());
    for (const unsigned char letter : text) add(letter);
  }
  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 1;
};

}  // namespace distopt
