// What the engines of one process do for each other: they break together, and know what the rank
// waits for.
//
// Ranks that wait in different groups never meet in a round, so probes must find such a deadlock. A
// rank that lacks the request, and waits in another group, answers with a chain: its own wait, the
// wait of a rank that it needs, and so on. No wait in a chain can end before the next, so a rank
// that finds its own present wait there is stuck for good.
#include "engine/engine.h"
#include "errors.h"

namespace distopt {
namespace {

constexpr std::chrono::seconds kTraceAfter{1};

}  // namespace

void Engine::belong_to(Engine& world, int process_set, std::vector<int> ranks) {
  const auto adopt = [&](Engine*) {
    process_->remove(*this);
    process_ = world.process_;
    {
      const Lock lock(mutex_);
      group_.process_set = process_set;
      group_.ranks = std::move(ranks);
    }
    process_->add(*this);

    // The job may have broken while the set's ranks were connecting.
    Lock lock(world.mutex_);
    const std::optional<Failure> failure = world.abandoned_;
    lock.unlock();
    if (failure) abandon(*failure);
  };
  Lock lock(mutex_);
  round_ended_.wait(lock, [this] { return driver_ == std::thread::id{}; });
  drive(lock, adopt, nullptr);
}

void Engine::start_timeline(const std::string& path, bool mark_cycles) {
  if (rank() == 0) return process_->timeline.start(path, mark_cycles, group_.hosts);
  process_->timeline.turn(true);
}

void Engine::stop_timeline() { process_->timeline.turn(false); }

void Engine::abandon(Failure failure) {
  {
    const Lock lock(mutex_);
    if (!abandoned_ && !ended_) abandoned_ = std::move(failure);
  }
  work_arrived_.notify_one();
}

void Engine::break_down(const std::exception& cause) {
  Failure failure = Failure::of(cause, watchdog_->heard_of_failure());
  const bool may_be_signal = failure.cause != Failure::Stall && failure.cause != Failure::Loss;
  if (failure.announced && may_be_signal) await_own_signal();
  {
    const Lock lock(mutex_);
    failure.announced |= abandoned_ && abandoned_->announced;
  }
  if (!failure.announced) watchdog_->announce(failure);
  process_->for_each([&](Engine& engine) { engine.abandon(failure); });

  if (Timeline& timeline = process_->timeline; timeline.is_on()) {
    Lock lock(mutex_);
    if (const Request* request = awaited()) {
      const Clock::time_point now = Clock::now();
      const Phases phases{waiting_since(*request), now, now, time_blocked(*request, now)};
      timeline.record(*request, group_.process_set, Outcome::Unfinished, phases);
    }
    lock.unlock();
    timeline.flush();
  }

  const Lock lock(mutex_);
  broken_ = failure.cause;
  end_with([this, failure](const Request& request) {
    return failure.error(group_.title_of(request) + " failed: " + failure.reason +
                         (failure.reason.ends_with('.') ? "" : ".") +
                         " The job cannot communicate any more, and must be restarted.");
  });
}

Engine::Overview Engine::look_around() {
  Overview overview;
  const std::thread::id first = process_->first_thread;
  bool has_one_thread = true;
  process_->for_each([&](Engine& engine) {
    const Lock lock(engine.mutex_);
    overview.has_other_groups |= &engine != this && !engine.ended_;
    overview.job_is_open |= !engine.group_.process_set && !engine.ended_;
    overview.last_completion = std::max(overview.last_completion, engine.last_completion_);
    has_one_thread &= !engine.many_requesters_ &&
                      (engine.requester_ == first || engine.requester_ == std::thread::id{});
    if (engine.waits_.empty() || engine.waits_[0].request->joins) return;
    const Wait& wait = engine.waits_[0];
    overview.blocked_in = &engine;
    overview.is_certain = wait.thread == first && engine.waits_.size() == 1;
    overview.chain = {};
    overview.chain.add(engine.group_.ranks[engine.rank()], wait.request->submitted,
                       engine.group_.title_of(*wait.request) +
                           (engine.group_.process_set ? "" : " with all ranks"));
    if (engine.traced_ == wait.request->submitted) overview.chain.add(engine.obstacles_);
  });
  // Another thread may yet make the request that the others wait for.
  overview.is_certain &= has_one_thread;
  return overview;
}

PeerStatus Engine::status(std::uint64_t key) {
  PeerStatus status;
  // The rank is seen to lack the request after it was seen to wait, so it lacked it while waiting.
  const Overview overview = look_around();
  status.idle = Clock::now() - overview.last_completion;
  if (overview.blocked_in && overview.blocked_in != this) {
    status.chain = overview.chain;
    status.is_blocked = overview.is_certain;
  }
  const Lock lock(mutex_);
  status.has = queue_.holds(key) ? Has::Request : join_ ? Has::Joined : Has::Nothing;
  status.matches = matches_;
  return status;
}

void Engine::trace_wait(const Request& awaited) {
  if (Clock::now() - waiting_since(awaited) < kTraceAfter) return;
  const Overview overview = look_around();
  if (!overview.has_other_groups || overview.blocked_in != this || !overview.is_certain) return;
  const Link& own = overview.chain.links[0];
  if (own.since != awaited.submitted) return;

  const Chain obstacles = watchdog_->trace(awaited, matches_);
  std::string cycle = own.sentence();
  for (const Link& link : obstacles) {
    if (link.rank == own.rank && link.since == own.since) {
      throw StallError("Ranks wait in different process sets, each for the next: " + cycle +
                       ". Make the collectives of overlapping sets in the same order on every "
                       "rank, or start them with the *_async forms.");
    }
    cycle += "; " + link.sentence();
  }
  const Lock lock(mutex_);
  traced_ = awaited.submitted;
  obstacles_ = obstacles;
}

}  // namespace distopt
