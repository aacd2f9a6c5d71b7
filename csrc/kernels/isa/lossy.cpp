#include "kernels/isa/lossy.h"

#include "kernels/isa/isa.h"

namespace distopt::DISTOPT_ISA {
namespace {

constexpr std::size_t kLanes = 32;  // whatever the instruction set, so that all add in one order
constexpr std::size_t kStretch = 1024;  // of a row, which stays in the first cache

void feed_back(float* values, float factor, const float* residuals, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) values[i] = factor * values[i] + residuals[i];
}

// As integers, magnitudes keep their order, and NaN is the greatest.
DISTOPT_INLINE float greatest_magnitude(const float* block) {
  std::int32_t greatest = 0;
  for (std::size_t i = 0; i < kBlockValues; ++i) {
    const std::int32_t bits = __builtin_bit_cast(std::int32_t, block[i]) & 0x7fffffff;
    greatest = bits > greatest ? bits : greatest;
  }
  return __builtin_bit_cast(float, greatest);
}

void quantise(float* __restrict values, std::size_t blocks, std::byte* __restrict message) {
  constexpr float kLevels = 127;
  constexpr float kLeastPeak = 1e-35f;   // whose reciprocal is still finite
  constexpr float kRounder = 0x1.8p23f;  // beside which a float has no fraction
  for (; blocks--; values += kBlockValues, message += kBlockBytes) {
    auto* const levels = reinterpret_cast<std::int8_t*>(message + sizeof(float));
    const float peak = greatest_magnitude(values);
    float scale = peak / kLevels;
    if (peak >= kLeastPeak && peak <= __FLT_MAX__) {
      const float inverse = kLevels / peak;
      for (std::size_t i = 0; i < kBlockValues; ++i) {
        const float level = values[i] * inverse + kRounder - kRounder;
        levels[i] = static_cast<std::int8_t>(static_cast<std::int32_t>(level));
        values[i] -= level * scale;
      }
    } else {
      __builtin_memset(levels, 0, kBlockValues);
      scale = peak < kLeastPeak ? 0 : __builtin_nanf("");
    }
    __builtin_memcpy(message, &scale, sizeof scale);
  }
}

template <class Store>
DISTOPT_INLINE void decode(const std::byte* __restrict message, std::size_t blocks,
                           float* __restrict values, Store store) {
  for (; blocks--; values += kBlockValues, message += kBlockBytes) {
    const auto* const levels = reinterpret_cast<const std::int8_t*>(message + sizeof(float));
    float scale;
    __builtin_memcpy(&scale, message, sizeof scale);
    for (std::size_t i = 0; i < kBlockValues; ++i) store(values[i], levels[i] * scale);
  }
}

void add_quantised(const std::byte* message, std::size_t blocks, float* sums) {
  decode(message, blocks, sums, [](float& sum, float x) DISTOPT_INLINE_LAMBDA { sum += x; });
}

void dequantise(const std::byte* message, std::size_t blocks, float factor, float* values) {
  decode(message, blocks, values,
         [factor](float& value, float x) DISTOPT_INLINE_LAMBDA { value = x * factor; });
}

DISTOPT_INLINE float dot(const float* a, const float* b, std::size_t count) {
  float lanes[kLanes] = {};
  std::size_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    for (std::size_t i = 0; i < kLanes; ++i) lanes[i] += a[done + i] * b[done + i];
  }
  for (std::size_t width = kLanes / 2; width; width /= 2) {
    for (std::size_t i = 0; i < width; ++i) lanes[i] += lanes[i + width];
  }
  for (; done < count; ++done) lanes[0] += a[done] * b[done];
  return lanes[0];
}

DISTOPT_INLINE void add_multiple(float* __restrict to, float factor, const float* __restrict from,
                                 std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

// Calls visit(a stretch of the matrix, its row, its first column, its length).
template <class Visit>
DISTOPT_INLINE void for_each_stretch(const LowRank& m, Visit visit) {
  for (std::size_t row = 0; row < m.rows; ++row) {
    for (std::size_t at = 0; at < m.columns; at += kStretch) {
      const std::size_t left = m.columns - at;
      visit(m.matrix + row * m.columns + at, row, at, left < kStretch ? left : kStretch);
    }
  }
}

void project(const LowRank& m, const float* gradient, float factor, const float* residual) {
  __builtin_memset(m.left, 0, m.rank * m.rows * sizeof(float));
  for_each_stretch(m, [&](float* values, auto row, auto at, auto count) DISTOPT_INLINE_LAMBDA {
    const std::size_t first = values - m.matrix;
    for (std::size_t i = 0; i < count; ++i) {
      values[i] = factor * gradient[first + i] + residual[first + i];
    }
    for (std::size_t k = 0; k < m.rank; ++k) {
      m.left[k * m.rows + row] += dot(values, m.right + k * m.columns + at, count);
    }
  });
}

void project_back(const LowRank& m) {
  __builtin_memset(m.right, 0, m.rank * m.columns * sizeof(float));
  for_each_stretch(m, [&](float* values, auto row, auto at, auto count) DISTOPT_INLINE_LAMBDA {
    for (std::size_t k = 0; k < m.rank; ++k) {
      add_multiple(m.right + k * m.columns + at, m.left[k * m.rows + row], values, count);
    }
  });
}

template <bool kDeflates>
void add_product(const LowRank& m) {
  for_each_stretch(m, [&](float* values, auto row, auto at, auto count) DISTOPT_INLINE_LAMBDA {
    if (!kDeflates) __builtin_memset(values, 0, count * sizeof(float));
    for (std::size_t k = 0; k < m.rank; ++k) {
      const float weight = m.left[k * m.rows + row];
      add_multiple(values, kDeflates ? -weight : weight, m.right + k * m.columns + at, count);
    }
  });
}

}  // namespace

const LossyKernels lossy{.feed_back = feed_back,
                         .quantise = quantise,
                         .add_quantised = add_quantised,
                         .dequantise = dequantise,
                         .project = project,
                         .project_back = project_back,
                         .expand = add_product<false>,
                         .deflate = add_product<true>};

}  // namespace distopt::DISTOPT_ISA
