// The rule for slow ranks, on made-up times.
#include "engine/straggling.h"

#include <cmath>
#include <random>

#include "harness.h"

namespace distopt::test {
namespace {

// The seconds that the judged rank, and each of the others, work before a request.
struct Work {
  double own, others;
  std::uint64_t key = 0;
  double elsewhere = 0;  // the part of `own` for which it is blocked in another group
};

struct Naming {
  double after, share;
};

std::optional<Naming> simulate(int requests, const std::function<Work(int)>& work_before) {
  constexpr double kTransfer = 0.002;
  Straggling rule(Seconds(60));
  Seconds now{}, own_total{};
  for (int request = 0; request < requests; ++request) {
    const Work work = work_before(request);
    const double length = std::max(work.own, work.others) + kTransfer;
    now += Seconds(length);
    own_total += Seconds(length - work.own + work.elsewhere);
    const Clock::time_point end(std::chrono::duration_cast<Clock::duration>(now));
    if (const auto loss = rule.observe({end, work.key, Seconds(length - work.others), own_total})) {
      return Naming{now.count(), loss->lost / loss->of};
    }
  }
  return {};
}

bool is_named(std::optional<Naming> naming, double earliest, double latest, double share) {
  return naming && naming->after >= earliest && naming->after <= latest &&
         std::abs(naming->share - share) < 0.02;
}

void slow_ranks_are_named() {
  check(is_named(simulate(9999, [](int) { return Work{0.098, 0.058}; }), 60, 67, 0.4));
  // Long steps take sixty of them.
  check(is_named(simulate(99, [](int) { return Work{10, 8}; }), 600, 620, 0.2));
  // It waits for its data, and then keeps up through the step's twenty buckets.
  const auto buckets = [](int i) { return Work{i % 20 ? 0.2 : 1.2, 0.2, i % 20ul}; };
  check(is_named(simulate(9999, buckets), 300, 320, 0.2));
  // No name comes twice.
  const auto numbered = [](int i) { return Work{0.098, 0.058, i * 64ul}; };
  check(is_named(simulate(9999, numbered), 60, 400, 0.4));
  // It turns slow after an hour.
  const auto later = [](int i) { return Work{i < 36'000 ? 0.098 : 0.198, 0.098}; };
  check(is_named(simulate(99'999, later), 3649, 3661, 0.42));
  // One step in ten is quick, and another rank pauses.
  const auto mostly = [](int i) { return Work{i % 10 ? 2.0 : 1.0, i == 30 ? 7.0 : 1.0}; };
  check(is_named(simulate(99, mostly), 100, 130, 0.4));
}

void others_are_not() {
  check(!simulate(500, [](int) { return Work{0.1, 0.01}; }));  // for less than a minute
  check(!simulate(99'999, [](int) { return Work{0.105, 0.1}; }));
  check(!simulate(99'999, [](int) { return Work{0.05, 0.1}; }));
  check(!simulate(99'999, [](int) { return Work{0.1, 0.05, 0, 0.05}; }));
  for (const double step : {0.01, 0.3, 5.0}) {
    for (const double pause : {2.0, 600.0}) {
      const int every = std::max(3, static_cast<int>(3 / step));
      check(!simulate(99'999, [&](int i) { return Work{i % every ? step : step + pause, step}; }));
      const auto at_a_barrier = [&](int i) {
        return i % (every + 1) ? Work{step, step} : Work{pause, 0, 1};
      };
      check(!simulate(99'999, at_a_barrier));
    }
    std::mt19937 random(1);
    std::exponential_distribution noise(1 / step);
    check(!simulate(200'000, [&](int) { return Work{noise(random), noise(random)}; }));
  }
  // It is a little late nearly always, and waits for all of that in between.
  check(!simulate(9999, [](int i) { return i % 10 ? Work{1.2, 1} : Work{1, 2.8}; }));
}

const Test rule("the rule for slow ranks", [](Engine& engine) {
  if (engine.size() > 1) return;
  slow_ranks_are_named();
  others_are_not();
});

}  // namespace
}  // namespace distopt::test
