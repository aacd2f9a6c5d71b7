// Weighted sums of the ranks' contributions, which exist only a block at a time, in float64.
//
// Element i goes to partial sum i % kLanes, so every instruction set gives the same bits.
#include "kernels/isa/blend.h"

#include "kernels/isa/formats.h"

namespace distopt::DISTOPT_ISA {
namespace {

constexpr std::size_t kBlock = 256;
constexpr std::size_t kLanes = 8;

std::size_t block_at(const Blend& args, std::size_t at) {
  return args.count - at < kBlock ? args.count - at : kBlock;
}

// Fills `total` up to a whole number of lanes.
template <class Format>
void blend_block(const Blend& args, int first, int last, std::size_t at, double* __restrict total) {
  const std::size_t n = block_at(args, at);
  for (int source = first; source < last; ++source) {
    const std::byte* data = source == args.own ? args.own_data : args.data + source * args.stride;
    Opened<Format, kBlock> opened(data, at, n);
    const auto* x = opened.values();
    const double weight = args.weights[source];
    if (source == first) {
      for (std::size_t i = 0; i < n; ++i) total[i] = weight * x[i];
    } else {
      for (std::size_t i = 0; i < n; ++i) total[i] += weight * x[i];
    }
  }
  for (std::size_t i = n; i % kLanes; ++i) total[i] = 0;
}

}  // namespace

Products blend_products(const Blend& args, int first, int middle, int last) {
  const auto fill =
      with_float_format(args.dtype, []<class Format>(Format) { return &blend_block<Format>; });
  double aa[kLanes] = {}, ab[kLanes] = {}, bb[kLanes] = {};
  alignas(64) double a[kBlock], b[kBlock];
  for (std::size_t at = 0; at < args.count; at += kBlock) {
    fill(args, first, middle, at, a);
    fill(args, middle, last, at, b);
    const std::size_t n = block_at(args, at);
    for (std::size_t i = 0; i < n; i += kLanes) {
#pragma GCC unroll 1  // which keeps the lanes, and not the rows, as what is vectorised
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        aa[lane] += a[i + lane] * a[i + lane];
        ab[lane] += a[i + lane] * b[i + lane];
        bb[lane] += b[i + lane] * b[i + lane];
      }
    }
  }
  for (std::size_t lane = 1; lane < kLanes; ++lane) {
    aa[0] += aa[lane];
    ab[0] += ab[lane];
    bb[0] += bb[lane];
  }
  return {aa[0], ab[0], bb[0]};
}

void blend(const Blend& args, int last, std::byte* out) {
  with_float_format(args.dtype, [&]<class Format>(Format) {
    alignas(64) double total[kBlock];
    alignas(64) typename Format::Value values[kBlock];
    for (std::size_t at = 0; at < args.count; at += kBlock) {
      const std::size_t n = block_at(args, at);
      blend_block<Format>(args, 0, last, at, total);
      for (std::size_t i = 0; i < n; ++i) values[i] = typename Format::Value(total[i]);
      Format::store(values, reinterpret_cast<typename Format::Stored*>(out) + at, n);
    }
  });
}

}  // namespace distopt::DISTOPT_ISA
