// Records how long each rank waits for each collective, and how long its data then take.
//
// Rank 0 of the job writes the file. Its header tells the others that it does, and after such a
// round they hand it their events. Those of a group that lacks rank 0 wait for the next round that
// has it. So the timeline needs no thread and no messages of its own, and one rank can start it.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "engine/trace_file.h"
#include "engine/wording.h"
#include "transport/transport.h"

namespace distopt {

enum class Outcome : std::uint8_t { Done, Declined, Failed, WhileJoined, Unfinished };

struct Phases {
  Clock::time_point waiting, agreed, done;
  Clock::duration blocked;  // the last part of that, in which the program waited
};

// One for each process. Any thread may call it.
class Timeline {
 public:
  Timeline();

  bool is_on() const { return on_.load(std::memory_order_relaxed); }
  bool has_events() const { return has_events_.load(std::memory_order_relaxed); }
  void turn(bool on) { on_.store(on, std::memory_order_relaxed); }

  // On rank 0. The file stays open for late events, until another takes its place.
  void start(const std::string& path, bool mark_cycles, std::vector<std::string> hosts);

  void record(const Request& request, int process_set, Outcome outcome, const Phases& phases);

  // All ranks of a group that has rank 0 call this.
  void hand_over(Transport& transport, const Group& group);

  // Writes this rank's own events, if it is rank 0.
  void flush();

 private:
  struct Event;
  struct Output {
    std::mutex mutex;
    std::unique_ptr<TraceFile> file;
    std::vector<std::string> hosts;
    bool marks_cycles = false;
    std::set<std::pair<int, int>> rows;  // the ranks and sets that have a name in the file
  };

  std::int64_t wall_time(Clock::time_point time) const;
  std::string take_batch();
  void write(int rank, std::string_view batch);
  std::string format(Output& output, int rank, const Event& event, std::string_view name) const;

  std::atomic<bool> on_ = false, has_events_ = false;
  const Clock::time_point origin_;
  const std::int64_t wall_origin_;  // in nanoseconds since 1970

  std::mutex mutex_;
  std::deque<std::string> batches_;
  std::uint64_t dropped_ = 0;
  const std::shared_ptr<Output> output_ = std::make_shared<Output>();
};

}  // namespace distopt
