// What the engine's driver does. agreement.h describes a round.
#include <cstdio>

#include "engine/engine.h"
#include "engine/execution.h"
#include "errors.h"

namespace distopt {
namespace {

constexpr std::chrono::milliseconds kCheckInterval{10};
constexpr std::chrono::seconds kSignalLag{1};  // between the ranks, as a launcher passes one on
constexpr std::chrono::seconds kStuckTransfer{1};

}  // namespace

void Engine::run_round() {
  if (paused_) {
    wait_for_news();
    const Lock lock(mutex_);
    if (!interrupt_ && first_thread_waits()) return;  // which drives from here on
  }
  const Header own = next_header();
  std::optional<Execution> execution;
  if (current_) execution.emplace(*transport_, *current_);
  if (transport_->hierarchy) {
    const std::uint64_t fingerprint = own.is_plain() ? own.signature | 1 : 0;
    Execution* const early = execution ? &*execution : nullptr;
    if (const auto totals = reduce_headers(*transport_, fingerprint, own.totals(), early)) {
      const Summary summary{.totals = *totals};
      begin_transfer(summary);
      execution->run();
      return end_transfer(summary, nullptr);
    }
  }

  std::byte* outbox = transport_->outbox();
  std::memcpy(outbox, &own, sizeof own);
  std::size_t sent = sizeof own;
  if (execution) sent += execution->offer_early(outbox + sent, transport_->header_bytes() - sent);
  transport_->share(header_sizes_);
  const Inbox inbox = transport_->receive_small(sent);
  const Summary summary = read_headers(inbox, headers_);
  if (summary.verdict == Verdict::Agreed && !summary.joined) {
    begin_transfer(summary);
    execution->finish(inbox, sizeof own);
    return end_transfer(summary, nullptr);
  }
  transport_->release();
  if (summary.verdict == Verdict::SomeoneLeft) return close_down(summary);
  if (summary.verdict == Verdict::RequestsDiffer) return reorder();
  begin_transfer(summary);
  end_transfer(summary, run_unusual(summary));
}

Header Engine::next_header() {
  Header own;
  if (group_.ranks[0] == 0) {
    own.records = rank() == 0 && process_->timeline.is_on();
    own.has_events = process_->timeline.has_events();
  }
  ++rounds_;
  const Lock lock(mutex_);
  check_not_abandoned();
  // Only the driver removes requests, so this one stays alive.
  current_ = queue_.next();
  own.queued = static_cast<std::uint32_t>(queue_.size());
  own.fresh = static_cast<std::uint32_t>(queue_.fresh());
  own.blocked = static_cast<float>(Seconds(blocked_).count());
  if (current_) {
    own.tentative = current_->tentative;
    own.key = current_->key;
    own.signature = current_->signature;
    own.sums = current_->sums;
  }
  if (leaving_ && !queue_.size()) {
    own.presence = Presence::Left;
  } else if (join_) {
    own.presence = current_ ? Presence::Joining : Presence::Joined;
    if (!join_round_) join_round_ = rounds_;
  }
  return own;
}

void Engine::begin_transfer(const Summary& summary) {
  Timeline& timeline = process_->timeline;
  if (group_.process_set == 0 && rank() != 0) timeline.turn(summary.records);
  agreed_.reset();
  if (group_.ranks[0] == 0 ? summary.records : timeline.is_on()) agreed_ = Clock::now();
  if (current_) {
    current_->sums = summary.totals.sums;
    current_->joined = summary.joined;
    const bool is_external = !current_->tensors.empty() && current_->tensors[0].external;
    if (is_external && summary.verdict == Verdict::Agreed && !summary.joined) {
      current_->turn = ++turns_;
    }
  }
  transferring_ = true;
}

std::exception_ptr Engine::run_unusual(const Summary& summary) {
  if (summary.verdict == Verdict::AllJoined) {
    join_->last_to_join = find_last_to_join(*transport_, {join_round_, join_->submitted}, group_);
    join_round_ = in_join_ = 0;
  } else if (summary.verdict == Verdict::Agreed) {
    const std::string refusal =
        run_with_joined_ranks(*transport_, current_, headers_, summary, group_);
    if (!refusal.empty()) return std::make_exception_ptr(Error(refusal));
  } else if (summary.tentative) {
    if (current_) current_->declined = true;
  } else {
    const std::string mismatch = find_mismatch(*transport_, current_, headers_, group_);
    if (current_) return std::make_exception_ptr(MismatchError(mismatch));
  }
  return nullptr;
}

void Engine::end_transfer(const Summary& summary, std::exception_ptr error) {
  const bool ends_join = summary.verdict == Verdict::AllJoined;
  Clock::time_point now = Clock::now();
  if (agreed_) {
    const Request& request = current_ ? *current_ : *join_;
    Outcome outcome = error              ? Outcome::Failed
                      : request.declined ? Outcome::Declined
                                         : Outcome::Done;
    if (!current_ && !ends_join) outcome = Outcome::WhileJoined;
    Lock lock(mutex_);
    const Clock::duration blocked = time_blocked(request, now);
    lock.unlock();
    process_->timeline.record(request, group_.process_set, outcome,
                              {waiting_since(request), *agreed_, now, blocked});
  }
  if (summary.records || summary.has_events) {
    process_->timeline.hand_over(*transport_, group_);
    // These are the last events, and any rank may read the file next.
    if (!summary.records) allgather_text(*transport_, "");
    now = Clock::now();
  }
  transferring_ = false;
  if (current_) check_own_pace(summary);

  const Lock lock(mutex_);
  // A rank in join() has run out of work, and loses nothing.
  blocked_ = join_ || !current_ ? Clock::duration{} : time_blocked(*current_, now);
  process_->blocked.fetch_add(blocked_.count(), std::memory_order_relaxed);
  for (Wait& wait : waits_) {
    if (wait.requester) wait.requester->reset();
  }
  last_completion_ = now;
  ++matches_;
  if (ends_join) complete(*std::exchange(join_, nullptr), nullptr);
  if (current_) complete(*current_, std::move(error));
  queue_.pop(std::exchange(current_, nullptr));
}

// The headers tell of the request before, so this looks at the time until that one ended.
void Engine::check_own_pace(const Summary& summary) {
  const int others = size() - summary.joined - 1;
  if (!others || !limits_.print_warnings || !matches_) return;
  const auto loss = straggling_.observe({
      .end = last_completion_,
      .key = current_->key,
      .others_blocked = (Seconds(summary.totals.blocked) - blocked_) / others,
      .own_total = Clock::duration(process_->blocked.load(std::memory_order_relaxed)),
  });
  if (!loss || process_->is_named_as_slow.exchange(true)) return;
  std::fprintf(stderr,
               "distopt: %s is slow: the other ranks%s have lost %.0f%% of the last %s waiting for "
               "it. Look at its data loading and its host, or record a timeline for `distopt "
               "report`.\n",
               group_.list_with_hosts({rank()}).c_str(), group_.where().c_str(),
               100 * (loss->lost / loss->of), in_seconds(loss->of).c_str());
}

void Engine::reorder() {
  Negotiation negotiation(*transport_, headers_, in_join_);
  const Header& own = headers_[rank()];
  Lock lock(mutex_);
  std::vector<std::uint64_t> keys = queue_.make_pending(own.fresh);
  if (negotiation.wants_all_keys()) keys = queue_.pending_keys();
  joined_when_paused_ = own.presence != Presence::Active;
  blocked_when_paused_ = blocked();
  const auto yields = [](const Wait& wait) { return wait.request->yields; };
  const bool is_patient = join_ || (!leaving_ && std::ranges::all_of(waits_, yields));
  // The last vote says that this rank makes no new request until one of these completes.
  const bool stuck = blocked_when_paused_ && !has_news() && std::ranges::none_of(waits_, yields);
  lock.unlock();

  // Only the driver changes what is pending.
  keys = negotiation.propose(keys);
  std::vector<std::uint32_t> votes;
  for (const std::uint64_t key : keys) {
    votes.push_back(negotiation.goes_along() ? Negotiation::kAnyNumber : queue_.pending(key));
  }
  votes.push_back(is_patient);
  votes.push_back(stuck);
  negotiation.count(votes);

  // With the common requests at the front of every queue, the next headers match.
  bool any_is_ready = false;
  lock.lock();
  current_ = nullptr;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    queue_.make_ready(keys[i], votes[i]);
    any_is_ready |= votes[i] != 0;
  }
  lock.unlock();
  if (any_is_ready) return;
  if (votes.back()) return report_deadlock();
  if (!votes[keys.size()]) decline_yielding();
  transport_->pause();
  paused_ = true;
}

void Engine::decline_yielding() {
  const Lock lock(mutex_);
  for (const auto& request : queue_.take([](const Request& each) { return each.yields; })) {
    request->declined = true;
    complete(*request, nullptr);
    blocked_when_paused_ = false;  // so that leaving is news
  }
}

bool Engine::has_news() const {
  return queue_.fresh() || bool(join_) != joined_when_paused_ || blocked() != blocked_when_paused_;
}

void Engine::wait_for_news() {
  transport_->waiter.until([this] {
    if (transport_->resumed_elsewhere()) return true;
    const Lock lock(mutex_);
    return has_news();
  });
  paused_ = false;
  transport_->resume();
}

void Engine::report_deadlock() {
  const auto is_stuck = [this](const Request& request) {
    const auto is_for_it = [&](const Wait& wait) { return wait.request == &request; };
    return leaving_ || (!join_ && std::ranges::any_of(waits_, is_for_it));
  };
  Lock lock(mutex_);
  stuck_ = queue_.take(is_stuck);
  const std::string doing =
      stuck_.empty() ? "join" : (leaving_ ? "exit with an unfinished " : "") + title_of(*stuck_[0]);
  lock.unlock();
  const std::string message =
      "Ranks wait for different collectives" + group_.where() +
      ", so none can complete: " + group_.list_by_value(allgather_text(*transport_, doing)) +
      ". No tensor was changed. Make the same calls, with the same names, on every rank, and look "
      "for one that depends on the rank or its data. If ranks have different numbers of batches, "
      "call join() after the last.";
  lock.lock();
  last_completion_ = Clock::now();
  ++matches_;
  for (const auto& request : std::exchange(stuck_, {})) {
    complete(*request, std::make_exception_ptr(MismatchError(message)));
  }
}

void Engine::close_down(const Summary& summary) {
  if (summary.has_events) process_->timeline.hand_over(*transport_, group_);
  watchdog_->stop_probing();
  transport_->waiter.until([this] { return watchdog_->settled(); });
  transport_->outbox();
  transport_->share(header_sizes_);
  transport_->receive();
  transport_->release();
  transport_->waiter.until([this] { return watchdog_->settled(); });
  watchdog_->close();
  await_own_signal();

  const std::string cause =
      " cannot complete, because " + group_.list_with_hosts(ranks_with(Presence::Left, headers_)) +
      " exited or called shutdown()" + (group_.process_set ? " or remove_process_set()" : "") +
      ". Every rank must make the same calls; in training, give all ranks the same number of "
      "batches, or have each call join() after its last.";
  const Lock lock(mutex_);
  end_with([this, cause](const Request& request) {
    return std::make_exception_ptr(Error(group_.title_of(request) + cause));
  });
}

void Engine::serve_probes() { watchdog_->serve(); }

const Request* Engine::awaited() const {
  if (!transferring_ && !waits_.empty()) return waits_.front().request;
  if (transferring_ && current_) return current_;
  return join_ ? join_.get() : current_ ? current_ : queue_.next();
}

// Rounds that only negotiate are no progress.
Clock::time_point Engine::waiting_since(const Request& request) const {
  return std::max(request.submitted, last_completion_);
}

// A thread that waits for any request is held up by those that run before it.
Clock::duration Engine::time_blocked(const Request& request, Clock::time_point now) const {
  if (waits_.empty()) return {};
  const Wait& wait = waits_.front();
  Clock::duration time = now - std::max(wait.since, waiting_since(request));
  // The thread that completes a future waits at once, and the program only when it needs the
  // result.
  if (wait.requester) time -= wait.requester->worked();
  return std::max(time, Clock::duration{});
}

void Engine::on_long_wait(Clock::time_point start) {
  const Clock::time_point now = Clock::now();
  if (now - last_check_ < kCheckInterval) return;
  last_check_ = now;
  // A signal handler may save the tensors, so it must not find them half written.
  if (!transferring_ || now - start >= kStuckTransfer) check_for_interruption();

  Lock lock(mutex_);
  check_not_abandoned();
  const Request* request = awaited();
  const bool is_mere_offer = request && request->yields && waits_.empty() && !transferring_;
  lock.unlock();
  watchdog_->serve();
  if (is_mere_offer) return;
  if (!request || transferring_) return watchdog_->watch(request, start);
  // The whole job's engine watches the wait in join(), until a rank leaves.
  if (request->joins && group_.process_set && look_around().job_is_open) return;
  watchdog_->watch(request, waiting_since(*request));
  trace_wait(*request);
}

void Engine::check_for_interruption() {
  if (!interrupt_) return;
  const auto share_watchdog = [this](bool is_shared) {
    const std::lock_guard guard(watchdog_mutex_);
    watchdog_is_shared_ = is_shared;
  };
  share_watchdog(true);
  (*interrupt_)();
  share_watchdog(false);
}

// A rank that has ended may have got a signal that is still on its way here. The program must see
// that, and not the error which follows from it.
void Engine::await_own_signal() {
  for (const Clock::time_point end = Clock::now() + kSignalLag; Clock::now() < end;) {
    Lock lock(mutex_);
    if (leaving_ || abandoned_) return;
    work_arrived_.wait_for(lock, kCheckInterval);
    lock.unlock();
    if (interrupt_) (*interrupt_)();
  }
}

}  // namespace distopt
