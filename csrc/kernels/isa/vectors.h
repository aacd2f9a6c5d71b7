// A format's elements, one register at a time. Each gives the same bits as its block form in
// formats.h, whose arrays compilers keep on the stack.
#pragma once

#include "kernels/isa/formats.h"

namespace distopt::DISTOPT_ISA {

#if defined(__AVX512F__)
inline constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr std::size_t kVectorBytes = 32;
#else
inline constexpr std::size_t kVectorBytes = 16;
#endif

template <class Vector>
DISTOPT_INLINE Vector load_unaligned(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
DISTOPT_INLINE void store_unaligned(Vector vector, void* to) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Has `Packed` (as stored), `Wide` (to compute on), widen() and narrow(), or is empty.
template <class Format>
struct Vectors {};

template <class T>
  requires std::is_same_v<T, float> || std::is_same_v<T, double>
struct Vectors<Native<T>> {
  typedef T Wide __attribute__((vector_size(kVectorBytes)));
  using Packed = Wide;

  static DISTOPT_INLINE Wide widen(Packed packed) { return packed; }
  static DISTOPT_INLINE Packed narrow(Wide wide) { return wide; }
};

template <>
struct Vectors<BFloat16> {
  typedef float Wide __attribute__((vector_size(kVectorBytes)));
  typedef std::uint16_t Packed __attribute__((vector_size(kVectorBytes / 2)));
  typedef std::uint32_t Bits __attribute__((vector_size(kVectorBytes)));

  static DISTOPT_INLINE Wide widen(Packed packed) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would convert each half by itself
    return Wide(Bits(_mm256_cvtepu16_epi32(__m128i(packed))) << 16);
#else
    return Wide(__builtin_convertvector(packed, Bits) << 16);
#endif
  }
  static DISTOPT_INLINE Packed narrow(Wide wide) {
    const Bits bits = Bits(wide);
    const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(wide != wide ? Bits{} + 0x7fc0 : nearest_even, Packed);
  }
};

#ifdef __F16C__
template <>
struct Vectors<Float16> {
  using Wide = Vectors<BFloat16>::Wide;
  using Packed = Vectors<BFloat16>::Packed;

#ifdef __AVX512F__
  static DISTOPT_INLINE Wide widen(Packed packed) {
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(packed));
  }
  static DISTOPT_INLINE Packed narrow(Wide wide) {
    return Packed(_mm512_maskz_cvtps_ph(0xffff, wide, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static DISTOPT_INLINE Wide widen(Packed packed) { return _mm256_cvtph_ps(__m128i(packed)); }
  static DISTOPT_INLINE Packed narrow(Wide wide) {
    return Packed(_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
};
#endif

}  // namespace distopt::DISTOPT_ISA
