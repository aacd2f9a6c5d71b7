// Sums of powers, and greatest magnitudes.
//
// Element i of a block goes to partial sum i % kLanes, and those are added as a tree. That order is
// the same for every width of vector, so every instruction set gives the same bits.
#include "kernels/isa/formats.h"

namespace distopt::DISTOPT_ISA {
namespace {

constexpr std::size_t kLanes = 32;
constexpr double kInfinity = __builtin_inf();
constexpr double kNaN = __builtin_nan("");

struct Absolute {
  DISTOPT_INLINE void add(double* sums, const auto* x, std::size_t n) const {
    for (std::size_t i = 0; i < n; ++i) sums[i] += __builtin_fabs(double(x[i]));
  }
};

struct Square {
  DISTOPT_INLINE void add(double* sums, const auto* x, std::size_t n) const {
    for (std::size_t i = 0; i < n; ++i) sums[i] += double(x[i]) * double(x[i]);
  }
};

// Multiples of a half need only products and a square root, which vectors have.
struct Power {
  double power;

  DISTOPT_INLINE void add(double* sums, const auto* x, std::size_t n) const {
    double base[kLanes], product[kLanes];
    for (std::size_t i = 0; i < n; ++i) base[i] = __builtin_fabs(double(x[i]));
    if (power > 1024 || 2 * power != unsigned(2 * power)) {
      for (std::size_t i = 0; i < n; ++i) sums[i] += __builtin_pow(base[i], power);
      return;
    }
    const unsigned whole = unsigned(power);
    for (std::size_t i = 0; i < n; ++i) product[i] = power == whole ? 1 : __builtin_sqrt(base[i]);
    for (unsigned bits = whole; bits; bits >>= 1) {
      if (bits & 1) {
        for (std::size_t i = 0; i < n; ++i) product[i] *= base[i];
      }
      for (std::size_t i = 0; i < n; ++i) base[i] *= base[i];
    }
    for (std::size_t i = 0; i < n; ++i) sums[i] += product[i];
  }
};

template <class Format, class Term>
double sum_block(const std::byte* data, std::size_t count, Term term) {
  double sums[kLanes] = {};
  std::size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    term.add(sums, Opened<Format, kLanes>(data, at, kLanes).values(), kLanes);
  }
  term.add(sums, Opened<Format, kLanes>(data, at, count % kLanes).values(), count % kLanes);
  for (std::size_t width = kLanes / 2; width; width /= 2) {
    for (std::size_t i = 0; i < width; ++i) sums[i] += sums[i + width];
  }
  return sums[0];
}

// Without their signs, floats are ordered as their bits are, with NaN above infinity.
template <class Format>
double greatest_in_block(const std::byte* data, std::size_t count) {
  using Stored = typename Format::Stored;
  using Bits =
      std::conditional_t<sizeof(Stored) == 2, std::int16_t,
                         std::conditional_t<sizeof(Stored) == 4, std::int32_t, std::int64_t>>;
  constexpr Bits kMagnitude = Bits(~std::uint64_t{0} >> (65 - 8 * sizeof(Bits)));
  Bits greatest = 0;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; ++i) {
    Bits bits;
    __builtin_memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    bits &= kMagnitude;
    greatest = bits > greatest ? bits : greatest;
  }
  const Stored stored = __builtin_bit_cast(Stored, greatest);
  typename Format::Value value;
  Format::load(&stored, &value, 1);
  return value;
}

template <class Format>
double real_block(const std::byte* data, std::size_t count, double power) {
  if (power == kInfinity) return greatest_in_block<Format>(data, count);
  if (power == 2) return sum_block<Format>(data, count, Square{});
  if (power == 1) return sum_block<Format>(data, count, Absolute{});
  return sum_block<Format>(data, count, Power{power});
}

template <class Format>
double complex_block(const std::byte* data, std::size_t count, double power) {
  if (power == 2) return real_block<Format>(data, 2 * count, power);
  double magnitudes[kNormBlock];
  for (std::size_t i = 0; i < count; ++i) {
    Opened<Format, 2> parts(data, 2 * i, 2);
    const double real = parts.values()[0], imaginary = parts.values()[1];
    magnitudes[i] =
        __builtin_isunordered(real, imaginary) ? kNaN : __builtin_hypot(real, imaginary);
  }
  return real_block<Native<double>>(reinterpret_cast<const std::byte*>(magnitudes), count, power);
}

template <class Format, bool kComplex>
double norm_of(const NormArgs& args) {
  constexpr std::size_t kBytes = sizeof(typename Format::Stored) * (kComplex ? 2 : 1);
  constexpr auto measure = kComplex ? complex_block<Format> : real_block<Format>;
  double total = args.total;
  for (std::size_t at = 0; at < args.count; at += kNormBlock) {
    const std::size_t n = args.count - at < kNormBlock ? args.count - at : kNormBlock;
    const double block = measure(args.data + at * kBytes, n, args.power);
    if (__builtin_isunordered(total, block)) return kNaN;
    total = args.power != kInfinity ? total + block : (block > total ? block : total);
  }
  return total;
}

}  // namespace

double norm(const NormArgs& args) {
  if (args.dtype == DType::Complex32) return norm_of<Float16, true>(args);
  if (args.dtype == DType::Complex64) return norm_of<Native<float>, true>(args);
  if (args.dtype == DType::Complex128) return norm_of<Native<double>, true>(args);
  return with_float_format(args.dtype,
                           [&]<class Format>(Format) { return norm_of<Format, false>(args); });
}

}  // namespace distopt::DISTOPT_ISA
