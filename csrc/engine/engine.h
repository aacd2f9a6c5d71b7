// Runs the requests of one group of ranks.
//
// One thread at a time is the driver: it alone uses the transport and the watchdog, a round at a
// time. A thread that waits for a request drives if nobody else does, so a blocking call involves
// no other thread. The progress thread drives for requests that nobody waits on yet, and answers
// probes in between.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "engine/agreement.h"
#include "engine/watchdog.h"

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

  void submit(std::shared_ptr<Request> request);
  bool poll(const Request& request);

  // Returns or throws only once the engine has stopped touching the request's tensors.
  void wait(Request& request, const Interrupt& interrupt = {});
  void run(std::shared_ptr<Request> request, const Interrupt& interrupt = {});

  // For a thread that waits while an agreed request's bytes move elsewhere, to call every few
  // milliseconds. Probes, warns and enforces the deadlines as a wait does, and throws once broken.
  void watch_elsewhere(const Request& request, Clock::time_point since);

  // Breaks the engine as Ctrl-C does, without waiting. The other ranks are told the reason.
  void give_up(std::string reason);

  // Tells the others, in the background, that this rank makes no more requests.
  void leave();

  // Waits until every other rank has left too, or has learned of it. The engine is then closed.
  void wait_until_closed(const Interrupt& interrupt = {});
  bool closed();

  // A broken engine may have messages in flight: abort the job instead of finalising MPI.
  bool broken();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Wait {
    Request* request;
    Clock::time_point blocked_from;  // when to assume that no other thread will make a request
  };

  // Under the lock.
  void enqueue(std::shared_ptr<Request> request);
  void await(Lock& lock, Request& request, const Interrupt& interrupt);
  void drive_until(Lock& lock, const std::function<bool()>& finished, const Interrupt& interrupt);
  template <class Task>
  void drive(Lock& lock, Task task, const Interrupt* interrupt);
  bool has_work() const { return !ended_ && (leaving_ || abandoned_ || !pending_.empty()); }
  bool blocked() const;
  void complete(Request& request, std::exception_ptr error);
  void end_with(std::function<std::exception_ptr(const Request&)> error_for);

  // The driver's, without the lock.
  void progress_loop();
  void run_round();
  void serve_probes();
  void wait_for_news();
  void reorder();
  void report_deadlock();
  void close_down();
  void break_down(const std::exception& cause);
  void on_long_wait(Clock::time_point start);

  std::unique_ptr<Transport> transport_;
  std::vector<std::string> hosts_;
  Limits limits_;
  std::unique_ptr<Watchdog> watchdog_;
  std::vector<Greeting> greetings_;
  std::vector<std::size_t> greeting_sizes_;
  const Interrupt* interrupt_ = nullptr;
  Clock::time_point last_check_, last_completion_;
  std::uint64_t turns_ = 0;
  bool transferring_ = false;
  bool paused_ = false;
  std::size_t pending_when_paused_ = 0;
  bool blocked_when_paused_ = false;

  std::mutex mutex_;
  std::condition_variable round_ended_, work_arrived_;
  std::deque<std::shared_ptr<Request>> pending_;
  std::vector<Wait> waits_;
  std::thread::id driver_, requester_;
  bool many_requesters_ = false;
  bool leaving_ = false;
  bool abandoned_ = false;
  std::string reason_ = "a wait for a collective was interrupted";
  bool broken_ = false;
  std::function<std::exception_ptr(const Request&)> ended_;  // set once no request can run any more
  std::thread progress_thread_;
};

}  // namespace distopt
