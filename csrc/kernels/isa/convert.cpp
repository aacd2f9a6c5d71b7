#include "kernels/conversions.h"
#include "kernels/isa/formats.h"

namespace distopt::DISTOPT_ISA {
namespace {

constexpr std::size_t kBlock = 256;

DISTOPT_INLINE float on_the_way_down(float value) { return value; }

// Rounds towards zero, and marks an inexact result in its last bit. Rounding that again, to fewer
// bits, gives what rounding the double would.
DISTOPT_INLINE float on_the_way_down(double value) {
  const float nearest = static_cast<float>(value);
  const double wanted = __builtin_fabs(value), got = __builtin_fabs(double(nearest));
  return float_of((bits_of(nearest) - (got > wanted)) | (got > wanted || got < wanted));
}

template <class Visit>
DISTOPT_INLINE void in_blocks(std::size_t count, Visit visit) {
  std::size_t at = 0;
  for (; at + kBlock <= count; at += kBlock) visit(at, kBlock);
  if (at < count) visit(at, (count - at) % kBlock);
}

template <class Wide, class Format>
struct Narrow {
  static void run(const ConvertArgs args) {
    const auto* from = reinterpret_cast<const Wide*>(args.from);
    const auto factor = static_cast<Wide>(args.factor);
    in_blocks(args.count, [&](std::size_t at, std::size_t n) DISTOPT_INLINE_LAMBDA {
      alignas(64) float block[kBlock];
      for (std::size_t i = 0; i < n; ++i) block[i] = on_the_way_down(from[at + i] * factor);
      Format::store(block, reinterpret_cast<typename Format::Stored*>(args.to) + at, n);
    });
  }
};

template <class Wide, class Format>
struct Widen {
  static void run(const ConvertArgs args) {
    auto* to = reinterpret_cast<Wide*>(args.to);
    const auto factor = static_cast<Wide>(args.factor);
    in_blocks(args.count, [&](std::size_t at, std::size_t n) DISTOPT_INLINE_LAMBDA {
      alignas(64) float block[kBlock];
      Format::load(reinterpret_cast<const typename Format::Stored*>(args.from) + at, block, n);
      for (std::size_t i = 0; i < n; ++i) to[at + i] = block[i] * factor;
    });
  }
};

template <template <class, class> class Direction>
void convert(const ConvertArgs& args) {
  const bool is_half = args.narrow == DType::Float16;
  if (args.wide == DType::Float32) {
    return is_half ? Direction<float, Float16>::run(args) : Direction<float, BFloat16>::run(args);
  }
  return is_half ? Direction<double, Float16>::run(args) : Direction<double, BFloat16>::run(args);
}

}  // namespace

extern const Conversions conversion_table{.narrow = convert<Narrow>, .widen = convert<Widen>};

}  // namespace distopt::DISTOPT_ISA
