// Combines the ranks' contributions in one pass over memory: every source is folded into a small
// block of values before the next block is read.
#include <type_traits>

#include "kernels/isa/vectors.h"

namespace distopt::DISTOPT_ISA {
namespace {

constexpr std::size_t kBlockBytes = 256;

// Integers are added and multiplied without a sign, where overflow wraps as it does in NumPy.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>,
                                    std::conditional_t<sizeof(T) <= 4, unsigned, std::uint64_t>, T>;

struct Add {
  template <class T>
  static DISTOPT_INLINE void fold(T* total, const T* next, std::size_t n) {
    for (std::size_t i = 0; i < n; ++i) total[i] = T(Wrapping<T>(total[i]) + Wrapping<T>(next[i]));
  }
};

struct Multiply {
  template <class T>
  static DISTOPT_INLINE void fold(T* total, const T* next, std::size_t n) {
    for (std::size_t i = 0; i < n; ++i) total[i] = T(Wrapping<T>(total[i]) * Wrapping<T>(next[i]));
  }
};

struct MultiplyComplex {
  template <class T>
  static DISTOPT_INLINE void fold(T* total, const T* next, std::size_t n) {
    for (std::size_t i = 0; i + 1 < n; i += 2) {
      // Volatile, or GCC fuses these for AVX-512 in spite of -ffp-contract=off, and bits differ.
      const volatile T real[] = {total[i] * next[i], total[i + 1] * next[i + 1]};
      const volatile T imaginary[] = {total[i] * next[i + 1], total[i + 1] * next[i]};
      total[i] = real[0] - real[1];
      total[i + 1] = imaginary[0] + imaginary[1];
    }
  }
};

// A NaN on any rank gives NaN.
template <bool kGreatest>
struct Extreme {
  template <class T>
  static DISTOPT_INLINE void fold(T* total, const T* next, std::size_t n) {
    for (std::size_t i = 0; i < n; ++i) {
      const bool wins = kGreatest ? next[i] > total[i] : next[i] < total[i];
      total[i] = (wins | (next[i] != next[i])) ? next[i] : total[i];
    }
  }
};

template <class Value>
struct Factors {
  Value before, after, divisor;

  explicit Factors(const Reduction& reduction)
      : before(Value(reduction.prescale)), after(Value(reduction.postscale)), divisor(1) {
    // A reciprocal is exact only for a power of two. Otherwise the mean of equal values could
    // drift.
    int exponent;
    if (__builtin_frexp(reduction.divisor, &exponent) == 0.5) {
      after = Value(reduction.postscale / reduction.divisor);
    } else {
      divisor = Value(reduction.divisor);
    }
  }
};

template <class Format, class Fold>
DISTOPT_INLINE void reduce_block(const ReduceArgs& args, Factors<typename Format::Value> factors,
                                 std::size_t at, std::size_t n) {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  constexpr bool kScales = std::is_floating_point_v<Value>;
  Value total[kBlockBytes / sizeof(Value)], next[kBlockBytes / sizeof(Value)];

  const auto load = [&](int source, Value* to) __attribute__((always_inline)) {
    Format::load(reinterpret_cast<const Stored*>(args.sources[source]) + at, to, n);
    if (kScales && factors.before != 1) {
      for (std::size_t i = 0; i < n; ++i) to[i] *= factors.before;
    }
  };
  load(0, total);
  for (int source = 1; source < args.source_count; ++source) {
    load(source, next);
    Fold::fold(total, next, n);
  }
  if (kScales && factors.divisor != 1) {
    for (std::size_t i = 0; i < n; ++i) total[i] /= factors.divisor;
  }
  if (kScales && factors.after != 1) {  // last, so that a mean that fits does not overflow
    for (std::size_t i = 0; i < n; ++i) total[i] *= factors.after;
  }
  Format::store(total, reinterpret_cast<Stored*>(args.out) + at, n);
  if (args.copy) Format::store(total, reinterpret_cast<Stored*>(args.copy) + at, n);
}

// The way of gradients. Returns how many elements it has done: all but less than a block.
template <class Format>
DISTOPT_INLINE std::size_t add_in_registers(const ReduceArgs& args,
                                            Factors<typename Format::Value> factors) {
  using Lanes = Vectors<Format>;
  using Packed = typename Lanes::Packed;
  constexpr int kRegisters = 4;
  constexpr std::size_t kStride = kRegisters * sizeof(Packed);
  const std::size_t bytes = args.count * sizeof(typename Format::Stored) / kStride * kStride;
  for (std::size_t at = 0; at < bytes; at += kStride) {
    const auto load = [&](const std::byte* source, int i) __attribute__((always_inline)) {
      return Lanes::widen(load_unaligned<Packed>(source + at + i * sizeof(Packed))) *
             factors.before;
    };
    typename Lanes::Wide total[kRegisters];
    for (int i = 0; i < kRegisters; ++i) total[i] = load(args.sources[0], i);
    for (int source = 1; source < args.source_count; ++source) {
      for (int i = 0; i < kRegisters; ++i) total[i] += load(args.sources[source], i);
    }
    if (factors.divisor != 1) {
      for (int i = 0; i < kRegisters; ++i) total[i] /= factors.divisor;
    }
    Packed results[kRegisters];
    for (int i = 0; i < kRegisters; ++i) results[i] = Lanes::narrow(total[i] * factors.after);
    const auto store = [&](std::byte* to) __attribute__((always_inline)) {
      for (int i = 0; i < kRegisters; ++i)
        store_unaligned(results[i], to + at + i * sizeof(Packed));
    };
    store(args.out);
    if (args.copy) store(args.copy);
  }
  return bytes / sizeof(typename Format::Stored);
}

// Takes `args` by value, so that the compiler knows that no store changes it.
template <class Format, class Fold>
void reduce_with(const ReduceArgs args) {
  constexpr std::size_t kBlock = kBlockBytes / sizeof(typename Format::Value);
  const Factors<typename Format::Value> factors(args.reduction);
  std::size_t at = 0;
  if constexpr (std::is_same_v<Fold, Add> && requires { typename Vectors<Format>::Wide; }) {
    at = add_in_registers<Format>(args, factors);
  }
  for (; at + kBlock <= args.count; at += kBlock) {
    reduce_block<Format, Fold>(args, factors, at, kBlock);
  }
  if (at < args.count) reduce_block<Format, Fold>(args, factors, at, (args.count - at) % kBlock);
}

template <class Format>
void reduce_real(const ReduceArgs& args) {
  switch (args.reduction.op) {
    case ReduceOp::Adasum:  // which collectives/adasum.cpp combines by itself
    case ReduceOp::Average:
    case ReduceOp::Sum:
      return reduce_with<Format, Add>(args);
    case ReduceOp::Min:
      return reduce_with<Format, Extreme<false>>(args);
    case ReduceOp::Max:
      return reduce_with<Format, Extreme<true>>(args);
    case ReduceOp::Product:
      return reduce_with<Format, Multiply>(args);
  }
}

template <class Format>
void reduce_complex(ReduceArgs args) {
  args.count *= 2;
  if (args.reduction.op == ReduceOp::Product) return reduce_with<Format, MultiplyComplex>(args);
  reduce_with<Format, Add>(args);
}

void reduce_bool(const ReduceArgs& args) {
  const ReduceOp op = args.reduction.op;
  if (op == ReduceOp::Sum || op == ReduceOp::Max) {
    return reduce_with<Native<std::uint8_t>, Extreme<true>>(args);
  }
  reduce_with<Native<std::uint8_t>, Extreme<false>>(args);
}

// Wide enough that a sum of 64-bit integers does not overflow before it is divided.
__extension__ using Wide = __int128;
__extension__ using WideUnsigned = unsigned __int128;

Wide scale_and_truncate(Wide value, double factor, double divisor) {
  if (factor == 1 && divisor >= 1 && divisor < 0x1p53 && divisor == __builtin_trunc(divisor)) {
    const auto whole = static_cast<std::int64_t>(divisor);
    return value == std::int64_t(value) ? std::int64_t(value) / whole : value / whole;
  }
  // Where a double holds the value it does the arithmetic, so that 10 * 0.3 is 3 as in Python.
  constexpr Wide kExact = Wide{1} << 53;
  const long double scaled = -kExact < value && value < kExact
                                 ? double(value) * factor / divisor
                                 : static_cast<long double>(value) * factor / divisor;
  return __builtin_fabsl(scaled) < 0x1p126L ? static_cast<Wide>(scaled) : 0;
}

template <class T>
void reduce_integer(const ReduceArgs& args) {
  const auto [op, prescale, postscale, divisor] = args.reduction;
  if (prescale == 1 && postscale == 1 && divisor == 1) return reduce_real<Native<T>>(args);
  for (std::size_t i = 0; i < args.count; ++i) {
    Wide total = 0;
    for (int source = 0; source < args.source_count; ++source) {
      Wide next = reinterpret_cast<const T*>(args.sources[source])[i];
      if (prescale != 1) next = scale_and_truncate(next, prescale, 1);
      if (source == 0 || (op == ReduceOp::Min && next < total) ||
          (op == ReduceOp::Max && next > total)) {
        total = next;
      } else if (op == ReduceOp::Product) {
        total = Wide(WideUnsigned(total) * WideUnsigned(next));
      } else if (op == ReduceOp::Sum || op == ReduceOp::Average) {
        total = Wide(WideUnsigned(total) + WideUnsigned(next));
      }
    }
    const T result = static_cast<T>(scale_and_truncate(total, postscale, divisor));
    reinterpret_cast<T*>(args.out)[i] = result;
    if (args.copy) reinterpret_cast<T*>(args.copy)[i] = result;
  }
}

}  // namespace

void reduce(const ReduceArgs& args) {
  // clang-format off
  switch (args.dtype) {
    case DType::Bool:              return reduce_bool(args);
    case DType::Int8:              return reduce_integer<std::int8_t>(args);
    case DType::Int16:             return reduce_integer<std::int16_t>(args);
    case DType::Int32:             return reduce_integer<std::int32_t>(args);
    case DType::Int64:             return reduce_integer<std::int64_t>(args);
    case DType::UInt8:             return reduce_integer<std::uint8_t>(args);
    case DType::UInt16:            return reduce_integer<std::uint16_t>(args);
    case DType::UInt32:            return reduce_integer<std::uint32_t>(args);
    case DType::UInt64:            return reduce_integer<std::uint64_t>(args);
    case DType::Float16:           return reduce_real<Float16>(args);
    case DType::BFloat16:          return reduce_real<BFloat16>(args);
    case DType::Float32:           return reduce_real<Native<float>>(args);
    case DType::Float64:           return reduce_real<Native<double>>(args);
    case DType::LongDouble:        return reduce_real<Native<long double>>(args);
    case DType::Complex32:         return reduce_complex<Float16>(args);
    case DType::Complex64:         return reduce_complex<Native<float>>(args);
    case DType::Complex128:        return reduce_complex<Native<double>>(args);
    case DType::ComplexLongDouble: return reduce_complex<Native<long double>>(args);
    default:                       __builtin_trap();  // check_reducible refuses the rest
  }
  // clang-format on
}

}  // namespace distopt::DISTOPT_ISA
