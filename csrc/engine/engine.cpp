// The engine's threads and queue. What the driver does in a round is in rounds.cpp.
#include "engine/engine.h"

#include <pthread.h>
#include <signal.h>

#include "engine/wording.h"
#include "errors.h"
#include "transport/hierarchy.h"

namespace distopt {
namespace {

using namespace std::chrono_literals;

constexpr auto kProbeInterval = 50ms;
constexpr auto kBlockedAfter = 500ms;

// Unlike a plain leak, this is not reported by leak checkers.
void keep_until_exit(std::shared_ptr<void> object) {
  static std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<void>>;
  const std::lock_guard lock(mutex);
  kept.push_back(std::move(object));
}

}  // namespace

Engine::Engine(std::unique_ptr<Transport> transport, std::shared_ptr<Network> network,
               std::vector<std::string> hosts, Limits limits)
    : transport_(std::move(transport)),
      group_(std::move(hosts)),
      limits_(limits),
      header_sizes_(size(), transport_->header_bytes()) {
  watchdog_ = std::make_unique<Watchdog>(std::move(network), rank(), group_, limits,
                                         [this](std::uint64_t key) { return status(key); });
  process_->add(*this);
  transport_->waiter.on_long_wait = [this](Clock::time_point start) { on_long_wait(start); };
  transport_->waiter.doze = [this](Clock::duration time) {
    Lock lock(mutex_);
    if (!waits_.empty() || leaving_ || join_) return false;
    work_arrived_.wait_for(lock, time);
    return true;
  };
  progress_thread_ = std::thread(&Engine::progress_loop, this);
}

Engine::~Engine() {
  abandon({});
  progress_thread_.join();
  process_->remove(*this);
  if (broken_ && size() > 1 && !watchdog_->network_is_closed()) {
    // The network may still write to their buffers.
    keep_until_exit(std::move(transport_));
    keep_until_exit(std::move(watchdog_));
  }
}

void Engine::submit(std::shared_ptr<Request> request) {
  request->prepare(size());
  {
    const Lock lock(mutex_);
    enqueue(std::move(request));
  }
  work_arrived_.notify_one();
}

void Engine::run(std::shared_ptr<Request> request, const Interrupt& interrupt) {
  request->prepare(size());
  Lock lock(mutex_);
  enqueue(request);
  await(lock, *request, request->submitted, interrupt);
}

bool Engine::poll(const Request& request) {
  const Lock lock(mutex_);
  return request.done;
}

void Engine::wait(Request& request, const Interrupt& interrupt) {
  Lock lock(mutex_);
  await(lock, request, Clock::now(), interrupt);
}

void Engine::watch_external(const Request& request, Clock::time_point since) {
  const auto watch = [&](Engine*) {
    watchdog_->serve();
    watchdog_->watch(&request, since);
  };
  Lock lock(mutex_);
  if (driver_ == std::thread::id{} && !ended_) drive(lock, watch, nullptr);
  if (broken_) std::rethrow_exception(ended_(request));
}

void Engine::give_up(std::string reason, bool interrupted) {
  abandon({std::move(reason), interrupted ? Failure::Interruption : Failure::Fault});
}

void Engine::end_generation() { abandon({"the job's ranks have changed", Failure::Loss, true}); }

void Engine::leave() {
  {
    const Lock lock(mutex_);
    leaving_ = true;
  }
  work_arrived_.notify_one();
}

void Engine::wait_until_closed(const Interrupt& interrupt) {
  Lock lock(mutex_);
  leaving_ = true;
  refuse_wait_in_handler();
  drive_until(lock, [this] { return bool(ended_); }, interrupt);
}

bool Engine::closed() {
  const Lock lock(mutex_);
  return ended_ && !broken_;
}

bool Engine::broken() {
  const Lock lock(mutex_);
  return broken_ || abandoned_;
}

bool Engine::interrupted() {
  const Lock lock(mutex_);
  if (broken_) return broken_ == Failure::Interruption;
  return abandoned_ && abandoned_->cause == Failure::Interruption;
}

bool Engine::is_sender() const {
  return !transport_->hierarchy || transport_->hierarchy->local->rank == 0;
}

bool Engine::has_lost_a_rank() {
  const Lock lock(mutex_);
  return broken_ == Failure::Loss || (abandoned_ && abandoned_->cause == Failure::Loss);
}

bool Engine::withdraw() {
  const Lock lock(mutex_);
  if (!ended_) throw std::logic_error("the engine still runs");
  const bool notes_have_left = watchdog_->withdraw();
  return transport_->withdraw() && notes_have_left;
}

void Engine::enqueue(std::shared_ptr<Request> request) {
  const std::thread::id self = std::this_thread::get_id();
  if (is_in_handler()) {
    throw Error(title_of(*request) +
                " was called from a signal handler that interrupted another collective. "
                "Set a flag in the handler, and act on it in the training loop.");
  }
  if (ended_) std::rethrow_exception(ended_(*request));
  if (leaving_)
    throw Error(title_of(*request) + " was called after shutdown(); call init() first.");
  if (join_) {
    throw Error(group_.title_of(*request) +
                " was called while this rank is in join(). Have all threads finish their "
                "collectives before one calls join().");
  }
  if (!request->follows_up && requester_ != self) {
    many_requesters_ |= requester_ != std::thread::id{};
    requester_ = self;
    requester_work_ = WorkMeter();
  }
  request->submitted = Clock::now();
  if (request->joins) {
    join_ = std::move(request);
  } else {
    queue_.push(std::move(request));
  }
}

void Engine::await(Lock& lock, Request& request, Clock::time_point now,
                   const Interrupt& interrupt) {
  if (!request.done) {
    refuse_wait_in_handler();
    Wait& wait = waits_.emplace_back(Wait{&request, now, std::this_thread::get_id(), {}});
    if (wait.thread != requester_) wait.requester.emplace(requester_work_).reset();
    if (driver_ != std::thread::id{}) work_arrived_.notify_one();  // it may be dozing
    drive_until(lock, [&] { return request.done; }, interrupt);
  }
  if (request.error) std::rethrow_exception(request.error);
}

// Nothing else lets a thread call the engine while it drives or waits.
bool Engine::is_in_handler() const {
  const std::thread::id self = std::this_thread::get_id();
  return driver_ == self || std::ranges::count(waits_, self, &Wait::thread) > 0;
}

void Engine::refuse_wait_in_handler() const {
  if (is_in_handler()) {
    throw Error("A signal handler cannot wait for a collective while another is under way.");
  }
}

void Engine::drive_until(Lock& lock, const std::function<bool()>& finished,
                         const Interrupt& interrupt) {
  std::exception_ptr interruption;
  const auto notice_interruption = [&] {
    try {
      if (interrupt && !interruption) interrupt();
    } catch (const std::exception&) {
      interruption = std::current_exception();
      abandon({});
    }
  };
  const Interrupt check = std::cref(notice_interruption);  // a copy would be allocated
  Clock::time_point checked;
  while (!finished()) {
    if (driver_ == std::thread::id{}) {
      drive(lock, &Engine::run_round, &check);
      continue;
    }
    round_ended_.wait_for(lock, Waiter::kLongestSleep);
    if (!finished() && Clock::now() - checked >= Waiter::kLongestSleep) {
      checked = Clock::now();
      lock.unlock();
      check();
      lock.lock();
    }
  }
  if (has_work()) work_arrived_.notify_one();
  if (interruption) std::rethrow_exception(interruption);
}

void Engine::progress_loop() {
  // Signals belong to the program's own threads.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "distopt");

  Lock lock(mutex_);
  while (!ended_) {
    if (driver_ == std::thread::id{} && has_work() && !first_thread_waits()) {
      drive(lock, &Engine::run_round, nullptr);
    } else if (work_arrived_.wait_for(lock, kProbeInterval) == std::cv_status::timeout && !ended_ &&
               limits_.idle_ranks_answer) {
      if (driver_ == std::thread::id{}) {
        drive(lock, &Engine::serve_probes, nullptr);
      } else {
        lock.unlock();
        serve_probes_for_driver();
        lock.lock();
      }
    }
  }
}

void Engine::serve_probes_for_driver() {
  const std::lock_guard guard(watchdog_mutex_);
  try {
    if (watchdog_is_shared_) watchdog_->serve();
  } catch (const Error& error) {
    abandon(Failure::of(error, watchdog_->heard_of_failure()));
  }
}

// It runs the signal handlers, which only the driver can keep apart from a transfer.
bool Engine::first_thread_waits() const {
  return std::ranges::count(waits_, process_->first_thread, &Wait::thread) > 0;
}

bool Engine::blocked() const {
  const Clock::time_point now = Clock::now();
  const auto is_long = [&](const Wait& wait) {
    // Where there are several threads, one that waits does not mean that the rank is stuck.
    const bool is_alone = !many_requesters_ && wait.thread == process_->first_thread;
    return now - wait.since >= (is_alone ? Seconds(kBlockedAfter) : limits_.warning);
  };
  return leaving_ || join_ || std::ranges::any_of(waits_, is_long);
}

void Engine::check_not_abandoned() const {
  if (abandoned_) std::rethrow_exception(abandoned_->error(abandoned_->reason));
}

void Engine::complete(Request& request, std::exception_ptr error) {
  request.error = std::move(error);
  request.done = true;
  std::erase_if(waits_, [&](const Wait& wait) { return wait.request == &request; });
  if (request.on_done) request.on_done();
}

void Engine::end_with(std::function<std::exception_ptr(const Request&)> error_for) {
  ended_ = std::move(error_for);
  current_ = nullptr;
  auto unfinished = queue_.take([](const Request&) { return true; });
  std::ranges::move(std::exchange(stuck_, {}), std::back_inserter(unfinished));
  if (join_) unfinished.push_back(std::move(join_));
  for (const auto& request : unfinished) complete(*request, ended_(*request));
}

}  // namespace distopt
