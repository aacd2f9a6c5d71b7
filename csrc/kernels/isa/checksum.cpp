// A sum of products, as in the NH hash (Black et al., 1999), with a key for each position. Its
// terms are independent, so it runs at the speed of memory. It tells accidents apart, not
// forgeries.
#include "kernels/isa/isa.h"

namespace distopt::DISTOPT_ISA {

std::uint64_t checksum(const std::byte* data, std::size_t bytes) {
  constexpr std::uint64_t kFirstKey = 0x6a09e667f3bcc908, kKeyStep = 0x9e3779b97f4a7c15;
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  const auto term = [](std::uint64_t word, std::uint64_t key) DISTOPT_INLINE_LAMBDA {
    const std::uint64_t keyed = word ^ key ^ key >> 27;
    // The word itself counts too, since one half of `keyed` may be zero.
    return (keyed & 0xffffffff) * (keyed >> 32) + word;
  };
  std::uint64_t sum = bytes, key = kFirstKey;
  for (std::size_t i = 0; i < bytes / kWord; ++i, key += kKeyStep) {
    std::uint64_t word;
    __builtin_memcpy(&word, data + i * kWord, kWord);
    sum += term(word, key);
  }
  std::uint64_t tail = 0;
  if (bytes % kWord) __builtin_memcpy(&tail, data + bytes / kWord * kWord, bytes % kWord);
  return sum + term(tail, key);
}

}  // namespace distopt::DISTOPT_ISA
