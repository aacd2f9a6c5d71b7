// Finds out who a long wait is for, warns, and enforces the deadlines.
//
// A collective cannot tell who is missing, so the waiting rank asks each of the others directly
// whether it has made the request. Even a rank that is busy computing answers, from its progress
// thread; one that is silent has stopped or is cut off.
#pragma once

#include <exception>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "engine/wording.h"
#include "transport/network.h"

namespace distopt {

using Seconds = std::chrono::duration<double>;

std::string in_seconds(Seconds time);

struct Limits {
  Seconds warning{60};
  std::optional<Seconds> timeout;  // a hard deadline, whether or not the missing ranks answer
  // Without a timeout, the deadline for ranks that do not answer, and for NCCL's and Gloo's
  // transfers.
  Seconds silence{600};
  std::optional<Seconds> drop{};  // in an elastic job, the silence after which a rank is lost
  bool print_warnings = true;
  // False if MPI may not be called while the user's own thread might be in it. Silence then says
  // nothing about a rank.
  bool idle_ranks_answer = true;
};

// Why a group cannot communicate any more.
struct Failure {
  enum Cause : int { Interruption, Fault, Stall, Loss };

  std::string reason = "a wait for a collective was interrupted";
  Cause cause = Interruption;
  bool announced = false;  // by the rank that had it first

  static Failure of(const std::exception& error, bool announced);
  std::exception_ptr error(const std::string& message) const;
};

// One rank's wait for one request.
struct Link {
  int rank = 0;  // in the whole job
  Clock::time_point since;
  char title[112] = {};

  std::string sentence() const;
};

// Waits of which none can end before the next. What does not fit is left out.
struct Chain {
  Link links[8];
  std::size_t length = 0;

  void add(int rank, Clock::time_point since, const std::string& title);
  void add(const Chain& rest);
  const Link* begin() const { return links; }
  const Link* end() const { return links + length; }
};

enum class Has : std::uint8_t { Nothing, Request, Joined };

// A rank's answer to a probe.
struct PeerStatus {
  Has has = Has::Nothing;
  bool is_blocked = false;    // it makes no request before the chain's first wait has ended
  std::uint64_t matches = 0;  // how many requests have run in this group
  Seconds idle{};             // since the last one in any group
  Chain chain;                // if it waits in another group
};

// Used by one thread at a time, like the transport.
class Watchdog {
 public:
  using Answer = std::function<PeerStatus(std::uint64_t key)>;

  Watchdog(std::shared_ptr<Network> network, int rank, const Group& group, Limits limits,
           Answer answer);

  // Answers probes. Throws if another rank has given up or vanished.
  void serve();

  // Call often while waiting for `awaited`, or with null while waiting for the others to exit.
  // Throws StallError at a deadline.
  void watch(const Request* awaited, Clock::time_point since);

  // Call after watch(), with the number of requests that have run. Returns the chain of a rank that
  // cannot make the request before a wait in another group has ended, if one is known.
  Chain trace(const Request& awaited, std::uint64_t matches);

  // Tells the others that this rank has given up.
  void announce(const Failure& failure);
  bool heard_of_failure() const { return heard_of_failure_; }

  // To close, each rank stops probing, waits until it is settled, joins a barrier, and then closes.
  // No message is left in the network, which MPI would complain of.
  void stop_probing() { closing_since_ = Clock::now(); }
  bool settled();
  void close();

  // As Transport::withdraw.
  bool withdraw();
  bool network_is_closed() const { return network_ && network_->is_closed(); }

 private:
  struct Notice {
    enum Type : int { Probe, Answer, GaveUp } type;
    int sender;
    std::uint64_t key;
    PeerStatus status;
    char reason[1000];
    Failure::Cause cause = Failure::Fault;
  };
  struct Sent {
    Notice notice;
    Network::Ticket ticket;
  };
  struct Peer {
    bool asked = false;     // and has not answered yet
    std::uint64_t key = 0;  // what its last answer was about
    PeerStatus status;
    Clock::time_point heard;
  };

  void listen();
  void send(int peer, Notice notice);
  void probe(int rank, std::uint64_t key);
  void report(const Request* awaited, Clock::time_point now);

  std::shared_ptr<Network> network_;
  int rank_;
  const Group& group_;
  Limits limits_;
  Answer answer_;

  Notice incoming_{};
  std::optional<Network::Ticket> listening_;
  std::list<Sent> sent_;
  std::vector<Peer> peers_;
  std::optional<Clock::time_point> closing_since_;
  bool heard_of_failure_ = false;

  // The present wait.
  Clock::time_point since_, next_report_, next_warning_, next_trace_;
  bool probed_ = false;
};

}  // namespace distopt
