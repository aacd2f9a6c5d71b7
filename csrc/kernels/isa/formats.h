// Number formats: how a block of stored elements becomes values to compute on, and back.
//
// A format has a `Stored` and a `Value` type, and `load` and `store` over n elements. The loops
// have no branches, so that the compiler turns them into vector instructions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "kernels/isa/isa.h"

namespace distopt::DISTOPT_ISA {

DISTOPT_INLINE std::uint32_t bits_of(float value) {
  return __builtin_bit_cast(std::uint32_t, value);
}
DISTOPT_INLINE float float_of(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

template <class T>
struct Native {
  using Stored = T;
  using Value = T;

  static DISTOPT_INLINE void load(const T* from, T* to, std::size_t n) {
    for (std::size_t i = 0; i < n; ++i) to[i] = from[i];
  }
  static DISTOPT_INLINE void store(const T* from, T* to, std::size_t n) { load(from, to, n); }
};

// The upper half of a float32.
struct BFloat16 {
  using Stored = std::uint16_t;
  using Value = float;

#ifdef __AVX2__
  static DISTOPT_INLINE __m256 load8(const Stored* from) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return __m256(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }

  // Left to itself, the compiler narrows the value and the mask apart, at twice the cost.
  static DISTOPT_INLINE void store16(__m256 low, __m256 high, Stored* to) {
    const auto round = [](__m256 values) DISTOPT_INLINE_LAMBDA {
      const __v8su bits = __v8su(values), nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
      const __m256i is_nan = __m256i(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
      return _mm256_blendv_epi8(__m256i(nearest_even), _mm256_set1_epi32(0x7fc0), is_nan);
    };
    const __m256i packed = _mm256_packus_epi32(round(low), round(high));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xd8));
  }
#endif

  static DISTOPT_INLINE void load(const Stored* from, float* to, std::size_t n) {
    for (std::size_t i = 0; i < n; ++i) to[i] = float_of(std::uint32_t{from[i]} << 16);
  }

  static DISTOPT_INLINE void store(const float* from, Stored* to, std::size_t n) {
    std::size_t i = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
    for (; i < n - n % 16; i += 16) {
      store16(_mm256_loadu_ps(from + i), _mm256_loadu_ps(from + i + 8), to + i);
    }
#endif
    for (; i < n; ++i) {
      const std::uint32_t bits = bits_of(from[i]);
      const std::uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
      to[i] = static_cast<Stored>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even);
    }
  }
};

// IEEE 754 binary16: 1 sign bit, 5 exponent bits with a bias of 15, and 10 fraction bits.
struct Float16 {
  using Stored = std::uint16_t;
  using Value = float;

#ifdef __AVX2__
  static DISTOPT_INLINE __m256 load8(const Stored* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  static DISTOPT_INLINE void store16(__m256 low, __m256 high, Stored* to) {
    auto* halves = reinterpret_cast<__m128i*>(to);
    _mm_storeu_si128(halves, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
  }
#endif

  static DISTOPT_INLINE float widen(std::uint32_t half) {
    const std::uint32_t magnitude = half & 0x7fff;
    const std::uint32_t subnormal = bits_of(static_cast<float>(int(magnitude)) * 0x1p-24f);
    const std::uint32_t normal = (magnitude << 13) + ((127 - 15) << 23);
    const std::uint32_t not_finite = (magnitude << 13) | 0x7f800000;
    const std::uint32_t wide =
        magnitude < 0x0400 ? subnormal : (magnitude < 0x7c00 ? normal : not_finite);
    return float_of(wide | (half & 0x8000) << 16);
  }

  static DISTOPT_INLINE Stored narrow(float value) {
    const std::uint32_t magnitude = bits_of(value) & 0x7fffffff;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const std::uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    const std::uint32_t normal =
        (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const std::uint32_t not_finite =
        magnitude > 0x7f800000 ? 0x7e00 | ((magnitude >> 13) & 0x3ff) : 0x7c00;
    const std::uint32_t half = magnitude < bits_of(0x1p-14f)
                                   ? subnormal
                                   : (magnitude < bits_of(0x1p16f) ? normal : not_finite);
    return static_cast<Stored>(half | (bits_of(value) >> 16 & 0x8000));
  }

  static DISTOPT_INLINE void load(const Stored* from, float* to, std::size_t n) {
    std::size_t i = 0;
#if defined(__AVX512F__)
    for (; i < n - n % 16; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
      _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
#elif defined(__F16C__)
    for (; i < n - n % 8; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
#endif
    for (; i < n; ++i) to[i] = widen(from[i]);
  }

  static DISTOPT_INLINE void store(const float* from, Stored* to, std::size_t n) {
    std::size_t i = 0;
#if defined(__AVX512F__)
    for (; i < n - n % 16; i += 16) {
      const __m256i halves =
          _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), halves);
    }
#elif defined(__F16C__)
    for (; i < n - n % 8; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
#endif
    for (; i < n; ++i) to[i] = narrow(from[i]);
  }
};

// Calls `visit` with the format of a 16-, 32- or 64-bit float type.
template <class Visit>
DISTOPT_INLINE auto with_float_format(DType dtype, Visit visit) {
  if (dtype == DType::Float32) return visit(Native<float>{});
  if (dtype == DType::BFloat16) return visit(BFloat16{});
  if (dtype == DType::Float16) return visit(Float16{});
  return visit(Native<double>{});
}

// Up to kSize stored elements as values: in place if they need no conversion.
template <class Format, std::size_t kSize>
class Opened {
 public:
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  static constexpr bool kInPlace = std::is_same_v<Stored, Value>;

  DISTOPT_INLINE Opened(const std::byte* data, std::size_t at, std::size_t n)
      : stored_(reinterpret_cast<Stored*>(const_cast<std::byte*>(data)) + at), n_(n) {
    reload();
  }

  DISTOPT_INLINE Value* values() {
    if constexpr (kInPlace) {
      return stored_;
    } else {
      return converted_;
    }
  }
  DISTOPT_INLINE void reload() {
    if constexpr (!kInPlace) Format::load(stored_, converted_, n_);
  }
  DISTOPT_INLINE void save() {
    if constexpr (!kInPlace) Format::store(converted_, stored_, n_);
  }

 private:
  Stored* stored_;
  std::size_t n_;
  alignas(64) Value converted_[kSize];
};

}  // namespace distopt::DISTOPT_ISA
