// What the engine's driver does. agreement.h describes a round.
#include "engine/engine.h"
#include "engine/execution.h"
#include "engine/wording.h"
#include "errors.h"

namespace distopt {
namespace {

constexpr std::chrono::milliseconds kCheckInterval{10};

}  // namespace

void Engine::run_round() {
  if (paused_) wait_for_news();

  // Only the driver removes requests, so this one stays alive and at the front.
  Request* request = nullptr;
  Greeting own{.presence = Presence::Left};
  {
    const Lock lock(mutex_);
    if (abandoned_) throw Error(reason_);
    if (!pending_.empty()) {
      request = pending_.front().get();
      own = {Presence::Active,   request->tentative, request->key,
             request->signature, pending_.size(),    request->tally};
    }
  }
  std::byte* outbox = transport_->outbox();
  std::memcpy(outbox, &own, sizeof own);
  std::optional<Execution> execution;
  if (request) {
    execution.emplace(*transport_, *request);
    execution->offer_early(outbox + sizeof own, transport_->greeting_bytes() - sizeof own);
  }
  transport_->share(greeting_sizes_);
  const Inbox inbox = transport_->receive();
  const Verdict verdict = read_greetings(inbox, greetings_);
  if (verdict != Verdict::Agreed) transport_->release();
  if (verdict == Verdict::SomeoneLeft) return close_down();
  if (verdict == Verdict::RequestsDiffer) return reorder();

  request->tally = {};
  for (const Greeting& greeting : greetings_) {
    for (std::size_t i = 0; i < greeting.tally.size(); ++i) request->tally[i] += greeting.tally[i];
  }
  std::exception_ptr error;
  if (verdict == Verdict::Agreed) {
    transferring_ = true;
    execution->finish(inbox, sizeof own);
    transferring_ = false;
    if (!request->tensors.empty() && request->tensors[0].elsewhere) request->turn = ++turns_;
  } else if (std::ranges::all_of(greetings_, &Greeting::tentative)) {
    request->declined = true;
  } else {
    error =
        std::make_exception_ptr(MismatchError(find_mismatch(*transport_, *request, greetings_)));
  }
  last_completion_ = Clock::now();
  const Lock lock(mutex_);
  complete(*request, std::move(error));
  pending_.pop_front();
}

void Engine::reorder() {
  std::vector<std::uint64_t> keys;
  {
    const Lock lock(mutex_);
    for (const auto& request : pending_) keys.push_back(request->key);
    pending_when_paused_ = keys.size();
    blocked_when_paused_ = blocked();
  }
  const Order order = negotiate(*transport_, greetings_, keys, blocked_when_paused_);
  if (order.ready.empty() && order.all_blocked) return report_deadlock();
  if (order.ready.empty()) {
    transport_->pause();
    paused_ = true;
    return;
  }
  // With the common requests at the front of every queue, the next greetings match.
  const Lock lock(mutex_);
  std::deque<std::shared_ptr<Request>> reordered;
  for (const std::size_t index : order.ready) reordered.push_back(std::move(pending_[index]));
  for (auto& request : pending_) {
    if (request) reordered.push_back(std::move(request));
  }
  pending_ = std::move(reordered);
}

void Engine::wait_for_news() {
  transport_->waiter.until([this] {
    if (transport_->resumed_elsewhere()) return true;
    const Lock lock(mutex_);
    return pending_.size() != pending_when_paused_ || blocked() != blocked_when_paused_;
  });
  paused_ = false;
  transport_->resume();
}

void Engine::report_deadlock() {
  std::vector<Request*> stuck;
  std::string doing;
  {
    const Lock lock(mutex_);
    for (const auto& request : pending_) {
      const auto is_for_it = [&](const Wait& wait) { return wait.request == request.get(); };
      if (leaving_ || std::ranges::any_of(waits_, is_for_it)) stuck.push_back(request.get());
    }
    doing = (leaving_ ? "exit with an unfinished " : "") + title_of(*stuck.at(0));
  }
  const std::string message =
      "Ranks wait for different collectives, so none can complete: " +
      list_by_value(allgather_text(*transport_, doing)) +
      ". No tensor was changed. Make the same calls, with the same names, on every rank, and look "
      "for one that depends on the rank or its data.";
  last_completion_ = Clock::now();
  const Lock lock(mutex_);
  for (Request* request : stuck)
    complete(*request, std::make_exception_ptr(MismatchError(message)));
  std::erase_if(pending_, [](const auto& request) { return request->done; });
}

void Engine::close_down() {
  std::vector<int> gone;
  for (int peer = 0; peer < size(); ++peer) {
    if (greetings_[peer].presence == Presence::Left) gone.push_back(peer);
  }
  watchdog_->stop_probing();
  transport_->waiter.until([this] { return watchdog_->settled(); });
  transport_->outbox();
  transport_->share(greeting_sizes_);
  transport_->receive();
  transport_->release();
  transport_->waiter.until([this] { return watchdog_->settled(); });
  watchdog_->close();

  const Lock lock(mutex_);
  end_with([who = list_ranks(gone, hosts_)](const Request& request) {
    return std::make_exception_ptr(
        Error(title_of(request) + " cannot complete, because " + who +
              " exited or called shutdown(). Every rank must make the same calls; in training, "
              "give all ranks the same number of batches."));
  });
}

void Engine::break_down(const std::exception& cause) {
  const bool stalled = dynamic_cast<const StallError*>(&cause) != nullptr;
  const std::string reason = cause.what();
  watchdog_->announce_failure(reason, stalled);
  const Lock lock(mutex_);
  broken_ = true;
  end_with([stalled, reason](const Request& request) {
    const std::string message = title_of(request) + " failed: " + reason +
                                (reason.ends_with('.') ? "" : ".") +
                                " The job cannot communicate any more, and must be restarted.";
    return stalled ? std::make_exception_ptr(StallError(message))
                   : std::make_exception_ptr(Error(message));
  });
}

void Engine::serve_probes() { watchdog_->serve(); }

void Engine::on_long_wait(Clock::time_point start) {
  const Clock::time_point now = Clock::now();
  if (now - last_check_ < kCheckInterval) return;
  last_check_ = now;
  if (interrupt_) (*interrupt_)();

  const Request* awaited = nullptr;
  {
    const Lock lock(mutex_);
    if (abandoned_) throw Error(reason_);
    if (!pending_.empty()) awaited = pending_.front().get();
    if (!waits_.empty() && !transferring_) awaited = waits_.front().request;
  }
  watchdog_->serve();
  // Rounds that only negotiate are no progress.
  const bool agreeing = awaited && !transferring_;
  watchdog_->watch(awaited, agreeing ? std::max(awaited->submitted, last_completion_) : start);
}

}  // namespace distopt
