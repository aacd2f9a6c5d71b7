// Finds out who a long wait is for, warns, and enforces the deadlines.
//
// A collective cannot tell who is missing, so the waiting rank asks each of the others directly
// whether it has made the request. Even a rank that is busy computing answers, from its progress
// thread; one that is silent has stopped or is cut off.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "transport/network.h"

namespace distopt {

using Seconds = std::chrono::duration<double>;

struct Limits {
  Seconds warning{60};
  std::optional<Seconds> timeout;  // a hard deadline, whether or not the missing ranks answer
  Seconds silence{600};            // without a timeout, the deadline for ranks that do not answer
  bool print_warnings = true;
  // False if MPI may not be called while the user's own thread might be in it. Silence then says
  // nothing about a rank.
  bool idle_ranks_answer = true;
};

// Used by one thread at a time, like the transport.
class Watchdog {
 public:
  using HasRequest = std::function<bool(std::uint64_t key)>;

  Watchdog(std::shared_ptr<Network> network, int rank, std::vector<std::string> hosts,
           Limits limits, HasRequest has_request);

  // Answers probes. Throws if another rank has given up.
  void serve();

  // Call often while waiting for `awaited`, or with null while waiting for the others to exit.
  // Throws StallError at a deadline.
  void watch(const Request* awaited, Clock::time_point since);

  // Tells the others that this rank has given up, unless one of them said so first.
  void announce_failure(const std::string& reason, bool stalled);

  // To close, each rank stops probing, waits until it is settled, joins a barrier, and then closes.
  // No message is left in the network, which MPI would complain of.
  void stop_probing() { probing_ = false; }
  bool settled();
  void close();

 private:
  struct Note {
    enum Type : int { Probe, Answer, Failure, Stall } type;
    int sender;
    std::uint64_t key;
    bool has_request;
    char reason[1000];
  };
  struct Sent {
    Note note;
    Network::Ticket ticket;
  };
  struct Peer {
    bool asked = false;  // and has not answered yet
    bool has_request = false;
    Clock::time_point heard;
  };

  void listen();
  void send(int peer, Note note);
  void probe_all(std::uint64_t key);
  void report(const Request* awaited, Clock::time_point now);

  std::shared_ptr<Network> network_;
  int rank_;
  std::vector<std::string> hosts_;
  Limits limits_;
  HasRequest has_request_;

  Note incoming_{};
  std::optional<Network::Ticket> listening_;
  std::list<Sent> sent_;
  std::vector<Peer> peers_;
  bool probing_ = true;
  bool failure_known_ = false;

  // The present wait.
  Clock::time_point since_, next_report_, next_warning_;
  bool probed_ = false;
};

}  // namespace distopt
