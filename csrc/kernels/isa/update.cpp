// Optimizer steps in one pass over memory. A block of a few cache lines goes through every stage
// (scale, decay, update, copy, average) before the next is read, so all arrays stream together.
#include "kernels/isa/formats.h"

namespace distopt::DISTOPT_ISA {
namespace {

constexpr std::size_t kBlock = 64;

// Tells the compiler that the arrays of a loop do not overlap.
#ifdef __clang__
#define DISTOPT_EACH(i, n) \
  _Pragma("clang loop vectorize(assume_safety)") for (std::size_t i = 0; i < n; ++i)
#else
#define DISTOPT_EACH(i, n) _Pragma("GCC ivdep") for (std::size_t i = 0; i < n; ++i)
#endif

DISTOPT_INLINE float root(float value) { return __builtin_sqrtf(value); }
DISTOPT_INLINE double root(double value) { return __builtin_sqrt(value); }

template <class Value>
DISTOPT_INLINE void read_scaled(Floats from, std::size_t at, std::size_t n, Value scale,
                                Value* to) {
  with_float_format(from.dtype, [&]<class Format>(Format) DISTOPT_INLINE_LAMBDA {
    Opened<Format, kBlock> source(from.data, at, n);
    DISTOPT_EACH(i, n) to[i] = Value(source.values()[i]) * scale;
  });
}

template <class Value>
DISTOPT_INLINE void write(const Value* from, Floats to, std::size_t at, std::size_t n) {
  with_float_format(to.dtype, [&]<class Format>(Format) DISTOPT_INLINE_LAMBDA {
    auto* stored = reinterpret_cast<typename Format::Stored*>(to.data) + at;
    typename Format::Value values[kBlock];
    if constexpr (Opened<Format, kBlock>::kInPlace) {
      DISTOPT_EACH(i, n) stored[i] = typename Format::Value(from[i]);
    } else {
      DISTOPT_EACH(i, n) values[i] = float(from[i]);
      Format::store(values, stored, n);
    }
  });
}

template <class Value>
DISTOPT_INLINE void blend(const Value* p, double weight, Floats into, std::size_t at,
                          std::size_t n) {
  with_float_format(into.dtype, [&]<class Format>(Format) DISTOPT_INLINE_LAMBDA {
    using Own = typename Format::Value;
    Opened<Format, kBlock> average(into.data, at, n);
    Own* s = average.values();
    DISTOPT_EACH(i, n) s[i] += Own(weight) * (Own(p[i]) - s[i]);
    average.save();
  });
}

template <class Format>
struct Adam {
  using Value = typename Format::Value;
  using Block = Opened<Format, kBlock>;

  AdamMath math;
  Value beta1, beta2, gain1, gain2, eps, lr, decay, kept;
  Value first_factor, second_factor;

  explicit Adam(const AdamSettings& s)
      : math(s.math),
        beta1(Value(s.beta1)),
        beta2(Value(s.beta2)),
        gain1(Value(1 - s.beta1)),
        gain2(Value(1 - s.beta2)),
        eps(Value(s.eps)),
        lr(Value(s.lr)),
        decay(Value(s.weight_decay)),
        kept(Value(math == AdamMath::TorchAdamW ? 1 - s.lr * s.weight_decay : 1)) {
    const double c1 = s.bias_correction ? 1 - __builtin_pow(s.beta1, s.step) : 1;
    const double c2 = s.bias_correction ? 1 - __builtin_pow(s.beta2, s.step) : 1;
    first_factor = Value(is_torch() ? s.lr / c1 : 1 / c1);
    second_factor = Value(is_torch() ? 1 / root(c2) : 1 / c2);
  }

  bool is_torch() const { return math == AdamMath::TorchAdam || math == AdamMath::TorchAdamW; }
  bool decays_gradient() const { return math == AdamMath::ApexAdam || math == AdamMath::TorchAdam; }

  DISTOPT_INLINE void apply(Value* p, Value* g, std::byte* const* state, std::size_t at,
                            std::size_t n) const {
    Block first(state[0], at, n), second(state[1], at, n);
    Value *m = first.values(), *v = second.values();
    Value square[kBlock];
    DISTOPT_EACH(i, n) {
      m[i] = beta1 * m[i] + gain1 * g[i];
      square[i] = v[i] = beta2 * v[i] + gain2 * g[i] * g[i];
    }
    first.save();
    second.save();
    if (state[2]) {
      Block greatest(state[2], at, n);
      Value* most = greatest.values();
      DISTOPT_EACH(i, n) {
        square[i] = most[i] = (most[i] > v[i]) | (most[i] != most[i]) ? most[i] : v[i];
      }
      greatest.save();
    }
    if (is_torch()) {
      DISTOPT_EACH(i, n) {
        p[i] = p[i] * kept - first_factor * m[i] / (root(square[i]) * second_factor + eps);
      }
      return;
    }
    DISTOPT_EACH(i, n) g[i] = m[i] * first_factor / (root(square[i] * second_factor) + eps);
    if (math == AdamMath::ApexAdamW && decay != 0) {
      DISTOPT_EACH(i, n) g[i] += decay * p[i];
    }
    DISTOPT_EACH(i, n) p[i] -= lr * g[i];
  }
};

template <class Format>
struct Sgd {
  using Value = typename Format::Value;

  Value lr, momentum, gain;
  bool nesterov, first_step;

  explicit Sgd(const SgdSettings& s)
      : lr(Value(s.lr)),
        momentum(Value(s.momentum)),
        gain(Value(1 - s.dampening)),
        nesterov(s.nesterov),
        first_step(s.first_step) {}

  bool decays_gradient() const { return true; }

  DISTOPT_INLINE void apply(Value* p, Value* g, std::byte* const* state, std::size_t at,
                            std::size_t n) const {
    if (state[0] && momentum != 0) {
      Opened<Format, kBlock> buffer(state[0], at, n);
      Value* b = buffer.values();
      DISTOPT_EACH(i, n) b[i] = first_step ? g[i] : momentum * b[i] + gain * g[i];
      DISTOPT_EACH(i, n) g[i] = nesterov ? g[i] + momentum * b[i] : b[i];
      buffer.save();
    }
    DISTOPT_EACH(i, n) p[i] -= lr * g[i];
  }
};

// Takes its arguments by value, so that the compiler knows that no store changes them.
template <class Format, class Rule>
void update(const UpdateRange range, const UpdateSettings settings, const Rule rule) {
  using Value = typename Format::Value;
  const Value scale = Value(settings.maximize ? -settings.gradient_scale : settings.gradient_scale);
  const Value decay = Value(rule.decays_gradient() ? settings.weight_decay : 0);

  for (std::size_t at = 0; at < range.count; at += kBlock) {
    const std::size_t n = range.count - at < kBlock ? range.count - at : kBlock;
    Opened<Format, kBlock> parameter(range.parameter.data, at, n);
    Value* p = parameter.values();
    if (range.gradient.data) {
      alignas(64) Value g[kBlock];
      read_scaled(range.gradient, at, n, scale, g);
      if (decay != 0) {
        DISTOPT_EACH(i, n) g[i] += decay * p[i];
      }
      rule.apply(p, g, range.state, at, n);
      parameter.save();
      if (range.copy.data || range.average.data) parameter.reload();
    }
    if (range.copy.data) write(p, range.copy, at, n);
    if (!range.average.data) continue;
    if (settings.average_weight == 1) {
      write(p, range.average, at, n);
    } else {
      blend(p, settings.average_weight, range.average, at, n);
    }
  }
}

#ifdef __AVX2__
// Mixed precision as it is nearly always used: a float32 parameter and average, and a gradient and
// copy of one 16-bit format. Six arrays stream faster if a cache line of each goes through every
// stage in registers. The arithmetic is that of `update`. Returns the number of elements done.
template <class Half>
std::size_t adam_in_registers(const UpdateRange range, const AdamSettings settings) {
  constexpr std::size_t kLine = 16, kAhead = 128;
  const Adam<Native<float>> rule(settings);
  const float scale = float(settings.maximize ? -settings.gradient_scale : settings.gradient_scale);
  const float weight = float(settings.average_weight);
  const auto floats = [](std::byte* data) { return reinterpret_cast<float*>(data); };
  float *ps = floats(range.parameter.data), *ms = floats(range.state[0]);
  float *vs = floats(range.state[1]), *averages = floats(range.average.data);
  const auto* gradients = reinterpret_cast<const std::uint16_t*>(range.gradient.data);
  auto* copies = reinterpret_cast<std::uint16_t*>(range.copy.data);

  std::size_t at = 0;
  for (; at + kLine <= range.count; at += kLine) {
    if (const std::size_t next = at + kAhead; next < range.count) {
      const void* lines[] = {gradients + next, ps + next, ms + next, vs + next, copies + next};
      for (const void* line : lines) __builtin_prefetch(line);
      if (averages) __builtin_prefetch(averages + next);
    }
    float results[kLine];
#pragma GCC unroll 2
    for (std::size_t lane = 0; lane < kLine; lane += 8) {
      const std::size_t i = at + lane;
      __m256 p = _mm256_loadu_ps(ps + i), g = Half::load8(gradients + i) * scale;
      if (rule.decay != 0 && rule.decays_gradient()) g += rule.decay * p;
      const __m256 m = rule.beta1 * _mm256_loadu_ps(ms + i) + rule.gain1 * g;
      const __m256 v = rule.beta2 * _mm256_loadu_ps(vs + i) + rule.gain2 * g * g;
      if (rule.is_torch()) {
        p = p * rule.kept -
            rule.first_factor * m / (_mm256_sqrt_ps(v) * rule.second_factor + rule.eps);
      } else {
        __m256 change = m * rule.first_factor / (_mm256_sqrt_ps(v * rule.second_factor) + rule.eps);
        if (rule.decay != 0 && !rule.decays_gradient()) change += rule.decay * p;
        p -= rule.lr * change;
      }
      if (averages) {
        const __m256 s = _mm256_loadu_ps(averages + i);
        _mm256_storeu_ps(averages + i, s + weight * (p - s));
      }
      _mm256_storeu_ps(ms + i, m);
      _mm256_storeu_ps(vs + i, v);
      _mm256_storeu_ps(ps + i, p);
      _mm256_storeu_ps(results + lane, p);
    }
    Half::store16(_mm256_loadu_ps(results), _mm256_loadu_ps(results + 8), copies + at);
  }
  return at;
}
#endif

std::size_t adam_shortcut([[maybe_unused]] const UpdateRange& range,
                          [[maybe_unused]] const AdamSettings& settings) {
#ifdef __AVX2__
  const Floats &gradient = range.gradient, &average = range.average;
  if (range.parameter.dtype != DType::Float32 || range.state[2] || !gradient.data ||
      !range.copy.data || range.copy.dtype != gradient.dtype ||
      (average.data && (average.dtype != DType::Float32 || settings.average_weight == 1))) {
    return 0;
  }
  if (gradient.dtype == DType::BFloat16) return adam_in_registers<BFloat16>(range, settings);
  if (gradient.dtype == DType::Float16) return adam_in_registers<Float16>(range, settings);
#endif
  return 0;
}

}  // namespace

void adam(const UpdateRange& range, const AdamSettings& settings) {
  const std::size_t done = adam_shortcut(range, settings);
  if (done == range.count) return;
  with_float_format(range.parameter.dtype, [&]<class Format>(Format) {
    update<Format>(range.slice(done, range.count - done), settings, Adam<Format>(settings));
  });
}

void sgd(const UpdateRange& range, const SgdSettings& settings) {
  with_float_format(range.parameter.dtype, [&]<class Format>(Format) {
    update<Format>(range, settings, Sgd<Format>(settings));
  });
}

}  // namespace distopt::DISTOPT_ISA
