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

#if defined(__AVX512F__)
constexpr std::size_t kWidth = 8;
#elif defined(__AVX2__)
constexpr std::size_t kWidth = 4;
#else
constexpr std::size_t kWidth = 2;
#endif
using Doubles = double __attribute__((vector_size(kWidth * sizeof(double))));

DISTOPT_INLINE Doubles load(const double* from) {
  Doubles values;
  __builtin_memcpy(&values, from, sizeof(values));
  return values;
}

DISTOPT_INLINE Doubles load(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Doubles{from[0], from[1]};
#endif
}

DISTOPT_INLINE Doubles absolute(Doubles x) {
  using Bits = decltype(x < x);
  return Doubles(Bits(x) & 0x7fffffffffffffff);
}

struct Absolute {
  DISTOPT_INLINE Doubles operator()(Doubles x) const { return absolute(x); }
};

struct Square {
  DISTOPT_INLINE Doubles operator()(Doubles x) const { return x * x; }
};

// A multiple of a half needs only products and a square root, which are far faster than pow.
struct HalvesPower {
  unsigned halves;

  DISTOPT_INLINE Doubles operator()(Doubles x) const {
    Doubles base = absolute(x), product = Doubles{} + 1;
    if (halves & 1) {
      for (std::size_t i = 0; i < kWidth; ++i) product[i] = __builtin_sqrt(base[i]);
    }
    for (unsigned bits = halves >> 1; bits; bits >>= 1, base *= base) {
      if (bits & 1) product *= base;
    }
    return product;
  }
};

struct AnyPower {
  double power;

  Doubles operator()(Doubles x) const {
    for (std::size_t i = 0; i < kWidth; ++i) x[i] = __builtin_pow(__builtin_fabs(x[i]), power);
    return x;
  }
};

template <class Format, class Term>
double sum_block(const std::byte* data, std::size_t count, Term term) {
  Doubles sums[kLanes / kWidth] = {};
  const auto add = [&](const std::byte* from, std::size_t at) DISTOPT_INLINE_LAMBDA {
    Opened<Format, kLanes> x(from, at, kLanes);
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kLanes / kWidth; ++i)
      sums[i] += term(load(x.values() + i * kWidth));
  };
  std::size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) add(data, at);
  if (at < count) {
    typename Format::Stored padded[kLanes] = {};
    __builtin_memcpy(padded, data + at * sizeof(padded[0]), count % kLanes * sizeof(padded[0]));
    add(reinterpret_cast<const std::byte*>(padded), 0);
  }
  double lanes[kLanes];
#pragma GCC unroll 32
  for (std::size_t i = 0; i < kLanes; ++i) lanes[i] = sums[i / kWidth][i % kWidth];
  for (std::size_t width = kLanes / 2; width; width /= 2) {
    for (std::size_t i = 0; i < width; ++i) lanes[i] += lanes[i + width];
  }
  return lanes[0];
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
  if (power <= 1024 && 2 * power == unsigned(2 * power)) {
    return sum_block<Format>(data, count, HalvesPower{unsigned(2 * power)});
  }
  return sum_block<Format>(data, count, AnyPower{power});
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
