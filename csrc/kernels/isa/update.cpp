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

DISTOPT_INLINE float* floats(const std::byte* data) {
  return reinterpret_cast<float*>(const_cast<std::byte*>(data));
}

template <class Value>
DISTOPT_INLINE void add_terms(Terms terms, std::size_t at, std::size_t n, Value scale, Value* to) {
  DISTOPT_EACH(i, n) to[i] = floats(terms.data[0])[at + i];
  for (int term = 1; term < terms.count; ++term) {
    DISTOPT_EACH(i, n) to[i] += floats(terms.data[term])[at + i];
  }
  DISTOPT_EACH(i, n) to[i] = to[i] / terms.divisor * terms.factor * scale;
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
void update(const UpdateRange range, const UpdateSettings settings, const Rule rule,
            std::size_t first = 0) {
  using Value = typename Format::Value;
  const Value scale = Value(settings.maximize ? -settings.gradient_scale : settings.gradient_scale);
  const Value decay = Value(rule.decays_gradient() ? settings.weight_decay : 0);

  for (std::size_t at = first; at < range.count; at += kBlock) {
    const std::size_t n = range.count - at < kBlock ? range.count - at : kBlock;
    Opened<Format, kBlock> parameter(range.parameter.data, at, n);
    Value* p = parameter.values();
    if (range.gradient.data) {
      alignas(64) Value g[kBlock];
      if (range.terms.count) {
        add_terms(range.terms, at, n, scale, g);
      } else {
        read_scaled(range.gradient, at, n, scale, g);
      }
      if (decay != 0) {
        DISTOPT_EACH(i, n) g[i] += decay * p[i];
      }
      rule.apply(p, g, range.state, at, n);
      parameter.save();
      if (range.copy.data || range.average.data) parameter.reload();
    }
    if (range.echo) write(p, {range.echo, DType::Float32}, at, n);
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
// May look past the array's end, where the next piece of a sharded step lies.
template <class T>
DISTOPT_INLINE void prefetch_after(const T* array, std::size_t at) {
  constexpr std::size_t kAhead = 128;
  __builtin_prefetch(reinterpret_cast<void*>(std::uintptr_t(array + at) + kAhead * sizeof(T)));
}

// The two ends of `adam_in_registers` in mixed precision: a 16-bit gradient, and a copy like it.
template <class Half>
struct HalfEnds {
  const std::uint16_t* gradients;
  std::uint16_t* copies;

  explicit HalfEnds(const UpdateRange& range)
      : gradients(reinterpret_cast<std::uint16_t*>(range.gradient.data)),
        copies(reinterpret_cast<std::uint16_t*>(range.copy.data)) {}

  DISTOPT_INLINE void prefetch(std::size_t at) const {
    prefetch_after(gradients, at);
    prefetch_after(copies, at);
  }
  DISTOPT_INLINE __m256 load(std::size_t at) const { return Half::load8(gradients + at); }
  DISTOPT_INLINE void store(__m256 low, __m256 high, std::size_t at) const {
    Half::store16(low, high, copies + at);
  }
};

// Its ends in a sharded step.
struct ShardEnds {
  Terms terms;
  float* echo;

  DISTOPT_INLINE void prefetch(std::size_t at) const {
    for (int term = 0; term < terms.count; ++term) prefetch_after(floats(terms.data[term]), at);
  }
  DISTOPT_INLINE __m256 load(std::size_t at) const {
    __m256 total = _mm256_loadu_ps(floats(terms.data[0]) + at);
    for (int term = 1; term < terms.count; ++term) {
      total += _mm256_loadu_ps(floats(terms.data[term]) + at);
    }
    return total / terms.divisor * terms.factor;
  }
  DISTOPT_INLINE void store(__m256 low, __m256 high, std::size_t at) const {
    _mm256_storeu_ps(echo + at, low);
    _mm256_storeu_ps(echo + at + 8, high);
  }
};

// For a float32 parameter and average. Six arrays stream faster if a cache line of each goes
// through every stage in registers. The arithmetic is that of `update`. Returns the number of
// elements done.
template <class Ends>
std::size_t adam_in_registers(const UpdateRange range, const AdamSettings settings,
                              const Ends ends) {
  constexpr std::size_t kLine = 16;
  const Adam<Native<float>> rule(settings);
  const float scale = float(settings.maximize ? -settings.gradient_scale : settings.gradient_scale);
  const float weight = float(settings.average_weight);
  float *ps = floats(range.parameter.data), *ms = floats(range.state[0]);
  float *vs = floats(range.state[1]), *averages = floats(range.average.data);

  std::size_t at = 0;
  for (; at + kLine <= range.count; at += kLine) {
    ends.prefetch(at);
    prefetch_after(ps, at);
    prefetch_after(ms, at);
    prefetch_after(vs, at);
    if (averages) prefetch_after(averages, at);
    float results[kLine];
#pragma GCC unroll 2
    for (std::size_t lane = 0; lane < kLine; lane += 8) {
      const std::size_t i = at + lane;
      __m256 p = _mm256_loadu_ps(ps + i), g = ends.load(i) * scale;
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
    ends.store(_mm256_loadu_ps(results), _mm256_loadu_ps(results + 8), at);
  }
  return at;
}
#endif

std::size_t adam_shortcut([[maybe_unused]] const UpdateRange& range,
                          [[maybe_unused]] const AdamSettings& settings) {
#ifdef __AVX2__
  const Floats &gradient = range.gradient, &average = range.average;
  if (range.parameter.dtype != DType::Float32 || range.state[2] || !gradient.data ||
      (average.data && (average.dtype != DType::Float32 || settings.average_weight == 1))) {
    return 0;
  }
  if (range.terms.count && range.echo && !range.copy.data) {
    return adam_in_registers(range, settings, ShardEnds{range.terms, floats(range.echo)});
  }
  if (range.echo || !range.copy.data || range.copy.dtype != gradient.dtype) return 0;
  if (gradient.dtype == DType::BFloat16)
    return adam_in_registers(range, settings, HalfEnds<BFloat16>(range));
  if (gradient.dtype == DType::Float16)
    return adam_in_registers(range, settings, HalfEnds<Float16>(range));
#endif
  return 0;
}

}  // namespace

void adam(const UpdateRange& range, const AdamSettings& settings) {
  const std::size_t done = adam_shortcut(range, settings);
  if (done == range.count) return;
  with_float_format(range.parameter.dtype, [&]<class Format>(Format) {
    update<Format>(range, settings, Adam<Format>(settings), done);
  });
}

void sgd(const UpdateRange& range, const SgdSettings& settings) {
  with_float_format(range.parameter.dtype, [&]<class Format>(Format) {
    update<Format>(range, settings, Sgd<Format>(settings));
  });
}

}  // namespace distopt::DISTOPT_ISA
