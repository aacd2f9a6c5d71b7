// A thread may be set to flush subnormal numbers to zero: TensorFlow's are, and so is one that
// loads a library built with -ffast-math. Ranks that compute the same result would then differ.
#pragma once

#include <cstdint>

namespace distopt {

// While it lives, this thread computes with subnormal numbers.
class KeepSubnormals {
 public:
  KeepSubnormals() : flushing_(control() & kFlushBits) {
    if (flushing_) set_control(control() & ~kFlushBits);
  }
  ~KeepSubnormals() {
    if (flushing_) set_control(control() | flushing_);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlushBits = 0x8040;  // MXCSR's FTZ and DAZ
  static std::uint64_t control() { return __builtin_ia32_stmxcsr(); }
  static void set_control(std::uint64_t bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushBits = 1 << 24;  // FPCR's FZ
  static std::uint64_t control() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr std::uint64_t kFlushBits = 0;
  static std::uint64_t control() { return 0; }
  static void set_control(std::uint64_t) {}
#endif

  std::uint64_t flushing_;
};

}  // namespace distopt
