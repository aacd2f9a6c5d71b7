// Runs the requests of one group of ranks.
//
// One thread at a time is the driver: it alone uses the transport and the watchdog, a round at a
// time. A thread that waits for a request drives if nobody else does, so a blocking call involves
// no other thread. The progress thread drives for requests that nobody waits on yet, and answers
// probes in between.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/agreement.h"
#include "engine/join.h"
#include "engine/process_state.h"
#include "engine/queue.h"
#include "engine/straggling.h"
#include "engine/watchdog.h"
#include "engine/work_meter.h"

namespace distopt {

class Engine {
 public:
  // Called now and then during a wait, on the waiting thread. If it throws, as on Ctrl-C, the wait
  // ends with that exception and the engine is broken: other ranks are somewhere in a round.
  using Interrupt = std::function<void()>;

  // `network` is null in a group of one.
  Engine(std::unique_ptr<Transport> transport, std::shared_ptr<Network> network,
         std::vector<std::string> hosts, Limits limits);
  ~Engine();

  int rank() const { return transport_->rank; }
  int size() const { return transport_->size; }
  bool is_sender() const;  // of a quantised allreduce

  // Makes a new engine that of a process set in `world`, whose members are these ranks there.
  void belong_to(Engine& world, int process_set, std::vector<int> ranks);

  // For the whole job's engine. Only rank 0 uses the arguments.
  void start_timeline(const std::string& path, bool mark_cycles);
  void stop_timeline();

  // After a request that `joins`, no other is accepted until it is done.
  void submit(std::shared_ptr<Request> request);
  bool poll(const Request& request);

  // Returns or throws only once the engine has stopped touching the request's tensors.
  void wait(Request& request, const Interrupt& interrupt = {});
  void run(std::shared_ptr<Request> request, const Interrupt& interrupt = {});

  // For a thread that waits while an agreed request's bytes move by another library, to call every
  // few milliseconds. Probes, warns and enforces the deadlines as a wait does, and throws once
  // broken.
  void watch_external(const Request& request, Clock::time_point since);

  // Breaks the engine as Ctrl-C does, without waiting. The other ranks are told the reason.
  void give_up(std::string reason, bool interrupted);

  // The same, for an elastic job that is about to form anew. It tells nobody.
  void end_generation();

  // Tells the others, in the background, that this rank makes no more requests.
  void leave();

  // Waits until every other rank has left too, or has learned of it. The engine is then closed.
  void wait_until_closed(const Interrupt& interrupt = {});
  bool closed();

  // A broken engine may have messages in flight, which MPI must not be finalised with.
  bool broken();
  bool interrupted();  // broken by a signal, here or on another rank, and not by a fault
  bool has_lost_a_rank();

  // As Transport::withdraw, for an engine that has broken.
  bool withdraw();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Wait {
    Request* request;
    Clock::time_point since;
    std::thread::id thread;
    std::optional<WorkMeter> requester;  // if that is another thread, which may compute meanwhile
  };

  // The rank, over all engines of its process.
  struct Overview {
    bool has_other_groups = false;
    bool job_is_open = false;  // the whole job's engine still runs requests
    Clock::time_point last_completion;
    const Engine* blocked_in = nullptr;
    bool is_certain = false;  // that it makes no request before the wait ends
    Chain chain;
  };

  // Under the lock.
  void enqueue(std::shared_ptr<Request> request);
  void await(Lock& lock, Request& request, Clock::time_point now, const Interrupt& interrupt);
  void drive_until(Lock& lock, const std::function<bool()>& finished, const Interrupt& interrupt);
  template <class Task>
  void drive(Lock& lock, Task task, const Interrupt* interrupt);
  bool has_work() const { return !ended_ && (queue_.size() || join_ || leaving_ || abandoned_); }
  bool has_news() const;
  bool blocked() const;
  bool first_thread_waits() const;
  bool is_in_handler() const;
  void refuse_wait_in_handler() const;
  const Request* awaited() const;
  Clock::duration time_blocked(const Request& request, Clock::time_point now) const;
  void check_not_abandoned() const;
  void complete(Request& request, std::exception_ptr error);
  void end_with(std::function<std::exception_ptr(const Request&)> error_for);

  // The driver's, without the lock.
  void progress_loop();
  void run_round();
  Header next_header();
  void begin_transfer(const Summary& summary);
  std::exception_ptr run_unusual(const Summary& summary);
  void end_transfer(const Summary& summary, std::exception_ptr error);
  void check_own_pace(const Summary& summary);
  void serve_probes();
  void wait_for_news();
  void reorder();
  void decline_yielding();
  void report_deadlock();
  void close_down(const Summary& summary);
  void on_long_wait(Clock::time_point start);
  void check_for_interruption();
  void await_own_signal();
  Clock::time_point waiting_since(const Request& request) const;

  // The progress thread's, without the lock.
  void serve_probes_for_driver();

  // In process_state.cpp, without the lock.
  void abandon(Failure failure);
  void break_down(const std::exception& cause);
  Overview look_around();
  PeerStatus status(std::uint64_t key);
  void trace_wait(const Request& awaited);

  std::unique_ptr<Transport> transport_;
  Group group_;
  Limits limits_;
  std::shared_ptr<ProcessState> process_ = std::make_shared<ProcessState>();
  std::unique_ptr<Watchdog> watchdog_;
  std::vector<Header> headers_;
  std::vector<std::size_t> header_sizes_;
  const Interrupt* interrupt_ = nullptr;
  Request* current_ = nullptr;                   // the request of this round
  std::optional<Clock::time_point> agreed_;      // set if the round goes into the timeline
  std::vector<std::shared_ptr<Request>> stuck_;  // while a deadlock is being reported
  Clock::time_point last_check_;
  Straggling straggling_{limits_.warning};
  Clock::duration blocked_{};  // by the latest request
  std::uint64_t rounds_ = 0, turns_ = 0, join_round_ = 0;
  int in_join_ = 0;  // at the last negotiation
  bool transferring_ = false;
  bool paused_ = false;
  bool joined_when_paused_ = false, blocked_when_paused_ = false;

  // While the driver runs a signal handler, which may save a model, the progress thread may use
  // the watchdog.
  std::mutex watchdog_mutex_;
  bool watchdog_is_shared_ = false;

  std::mutex mutex_;
  std::condition_variable round_ended_, work_arrived_;
  Queue queue_;
  std::shared_ptr<Request> join_;
  std::vector<Wait> waits_;
  std::uint64_t matches_ = 0;  // the rounds that have ended requests, which is alike on all ranks
  Clock::time_point last_completion_;
  Chain obstacles_;  // to the request that was made at `traced_`
  Clock::time_point traced_;
  std::thread::id driver_, requester_;
  WorkMeter requester_work_;
  bool many_requesters_ = false;
  bool leaving_ = false;
  std::optional<Failure> abandoned_;
  std::optional<Failure::Cause> broken_;
  std::function<std::exception_ptr(const Request&)> ended_;  // set once no request can run any more
  std::thread progress_thread_;
};

template <class Task>
void Engine::drive(Lock& lock, Task task, const Interrupt* interrupt) {
  driver_ = std::this_thread::get_id();
  interrupt_ = interrupt;
  transport_->waiter.may_spin = interrupt != nullptr;
  lock.unlock();
  try {
    std::invoke(task, this);
  } catch (const std::exception& cause) {
    break_down(cause);
  }
  lock.lock();
  driver_ = {};
  round_ended_.notify_all();
  if (ended_) work_arrived_.notify_one();
}

}  // namespace distopt
