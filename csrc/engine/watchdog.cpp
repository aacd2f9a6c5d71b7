#include "engine/watchdog.h"

#include <cstdio>
#include <utility>

#include "errors.h"

namespace distopt {
namespace {

Clock::duration ticks(Seconds seconds) {
  return std::chrono::duration_cast<Clock::duration>(seconds);
}

}  // namespace

std::string in_seconds(Seconds time) {
  char text[32];
  std::snprintf(text, sizeof text, time.count() < 10 ? "%.1f s" : "%.0f s", time.count());
  return text;
}

Failure Failure::of(const std::exception& error, bool announced) {
  Cause cause = Fault;
  if (dynamic_cast<const StallError*>(&error)) cause = Stall;
  if (dynamic_cast<const LostError*>(&error)) cause = Loss;
  if (dynamic_cast<const InterruptionError*>(&error)) cause = Interruption;
  return {error.what(), cause, announced};
}

std::exception_ptr Failure::error(const std::string& message) const {
  if (cause == Stall) return std::make_exception_ptr(StallError(message));
  if (cause == Loss) return std::make_exception_ptr(LostError(message));
  if (cause == Interruption) return std::make_exception_ptr(InterruptionError(message));
  return std::make_exception_ptr(Error(message));
}

std::string Link::sentence() const {
  return "rank " + std::to_string(rank) + " waits for " + title;
}

void Chain::add(int rank, Clock::time_point since, const std::string& title) {
  Link& link = links[length++] = {rank, since, {}};
  // The end names the group.
  const std::size_t room = sizeof link.title - 1, tail = room / 3;
  const std::string shown = title.size() <= room ? title
                                                 : title.substr(0, room - tail - 3) + "..." +
                                                       title.substr(title.size() - tail);
  shown.copy(link.title, room);
}

void Chain::add(const Chain& rest) {
  for (const Link& link : rest) {
    if (length < std::size(links)) links[length++] = link;
  }
}

Watchdog::Watchdog(std::shared_ptr<Network> network, int rank, const Group& group, Limits limits,
                   Answer answer)
    : network_(std::move(network)),
      rank_(rank),
      group_(group),
      limits_(limits),
      answer_(std::move(answer)),
      peers_(group.ranks.size()) {
  if (network_) listen();
}

void Watchdog::listen() {
  listening_ = network_->receive(&incoming_, sizeof incoming_, Network::kAnyone, kWatchdogTag);
}

void Watchdog::send(int peer, Notice notice) {
  notice.sender = rank_;
  Sent& sent = sent_.emplace_back(notice, 0);
  sent.ticket = network_->send(&sent.notice, sizeof notice, peer, kWatchdogTag);
}

void Watchdog::serve() {
  while (listening_ && network_->finished(*listening_)) {
    const Notice notice = incoming_;
    listen();
    Peer& peer = peers_.at(notice.sender);
    peer.heard = Clock::now();
    if (notice.type == Notice::Probe) {
      send(notice.sender, {Notice::Answer, 0, notice.key, answer_(notice.key), {}});
    } else if (notice.type == Notice::Answer) {
      peer.asked = false;
      peer.key = notice.key;
      peer.status = notice.status;
    } else {
      heard_of_failure_ = true;
      std::rethrow_exception(Failure{.cause = notice.cause}.error(
          group_.list_with_hosts({notice.sender}) + " gave up: " + notice.reason));
    }
  }
  if (const std::optional<int> lost = listening_ ? network_->lost() : std::nullopt) {
    heard_of_failure_ = true;  // the network has told all
    throw LostError(group_.list_with_hosts({*lost}) +
                    " has vanished: its process was killed or has crashed, or its link is down");
  }
  sent_.remove_if([&](const Sent& sent) { return network_->finished(sent.ticket); });
}

void Watchdog::watch(const Request* awaited, Clock::time_point since) {
  Seconds period = std::min(limits_.warning, limits_.timeout.value_or(limits_.silence / 10));
  if (limits_.drop) period = std::min(period, *limits_.drop / 4);
  if (since != since_) {
    since_ = since;
    next_report_ = since + ticks(period);
    next_warning_ = since + ticks(limits_.warning);
    next_trace_ = {};
    probed_ = false;
  }
  const Clock::time_point now = Clock::now();
  // No probe tells any more who is silent, but all ranks are known to be closing.
  if (closing_since_ && now - *closing_since_ >= limits_.timeout.value_or(limits_.silence)) {
    throw StallError(group_.list({rank_}) + " has waited " + in_seconds(now - *closing_since_) +
                     " for all ranks to disconnect. Look for one that is stopped or cut off; if "
                     "they are only slow, raise DISTOPT_TIMEOUT_SECONDS.");
  }
  const Clock::duration time_to_answer = ticks(std::min(Seconds{2}, period / 2));
  if (!probed_ && now >= next_report_ - time_to_answer) {
    for (std::size_t rank = 0; rank < peers_.size(); ++rank)
      probe(rank, awaited ? awaited->key : 0);
    probed_ = true;
    // If this rank was itself held up, the others still get their time to answer.
    next_report_ = std::max(next_report_, now + time_to_answer);
  }
  if (now < next_report_) return;
  report(awaited, now);
  probed_ = false;
  next_report_ += ticks(period);
  if (limits_.timeout && now < since + ticks(*limits_.timeout)) {
    next_report_ = std::min(next_report_, since + ticks(*limits_.timeout));
  }
}

Chain Watchdog::trace(const Request& awaited, std::uint64_t matches) {
  const Clock::time_point now = Clock::now();
  // A probe just before a report would look unanswered.
  if (now >= next_trace_ && !probed_ && limits_.idle_ranks_answer) {
    for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
      const Peer& peer = peers_[rank];
      const bool is_there = peer.heard > since_ && peer.key == awaited.key &&
                            peer.status.has != Has::Nothing && peer.status.matches == matches;
      if (!is_there) probe(rank, awaited.key);
    }
    next_trace_ = now + std::min(ticks(Seconds{4}), (now - since_) / 4);
  }
  for (const Peer& peer : peers_) {
    // One with more matches lacks the request because it has run there already.
    if (peer.key == awaited.key && peer.status.has == Has::Nothing && peer.status.is_blocked &&
        peer.status.matches <= matches) {
      return peer.status.chain;
    }
  }
  return {};
}

void Watchdog::probe(int rank, std::uint64_t key) {
  if (closing_since_ || rank == rank_ || std::exchange(peers_[rank].asked, true)) return;
  send(rank, {Notice::Probe, 0, key, {}, {}});
}

void Watchdog::report(const Request* awaited, Clock::time_point now) {
  const bool joins = awaited && awaited->joins;
  std::vector<int> absent, silent;
  std::string elsewhere;
  Seconds waited = now - since_, stillness = waited;
  bool first_to_wait = true, silent_too_long = false;
  for (int rank = 0; rank < static_cast<int>(peers_.size()); ++rank) {
    const Peer& peer = peers_[rank];
    const PeerStatus& status = peer.status;
    if (rank == rank_) continue;
    if (!peer.asked) stillness = std::min(stillness, status.idle);
    if (peer.asked && limits_.idle_ranks_answer) {
      silent.push_back(rank);
      const Seconds quiet = now - std::max(since_, peer.heard);
      silent_too_long |= quiet >= limits_.timeout.value_or(limits_.silence) ||
                         (limits_.drop && quiet >= *limits_.drop);
    } else if ((peer.asked || status.has == Has::Nothing) && !(awaited && awaited->done)) {
      absent.push_back(rank);
      if (!peer.asked && status.chain.length && elsewhere.empty()) {
        elsewhere = " Meanwhile " + status.chain.links[0].sentence() + ".";
      }
    } else if (rank < rank_ && (joins || status.has != Has::Joined)) {
      first_to_wait = false;
    }
  }
  // A rank that has finished waits for as long as the others work. So does one in join(), if their
  // work shows in the collectives of some group.
  if (!awaited && silent.empty()) return;
  if (joins && silent.empty()) {
    if (stillness < std::min(limits_.warning, limits_.timeout.value_or(Seconds::max()))) return;
    waited = stillness;
  }

  std::string message = group_.list({rank_}) + " has waited " + in_seconds(waited) +
                        (awaited ? " for " + group_.title_of(*awaited) : " to exit") + ".";
  if (awaited && !absent.empty()) {
    message += " Not there yet: " + group_.list_with_hosts(absent) + "." + elsewhere;
  }
  if (!silent.empty()) {
    message += " Not answering (stopped, dead or cut off): " + group_.list_with_hosts(silent) + ".";
  } else if (absent.empty()) {
    message += " All ranks are there, but its data do not move.";
  }
  // All ranks have launched a transfer that is another library's, so none is merely slow to come.
  const bool is_external = awaited && awaited->done;
  const Seconds deadline = limits_.timeout.value_or(is_external ? limits_.silence : Seconds::max());
  if (silent_too_long && limits_.drop) throw LostError(message);
  if (silent_too_long || (awaited && waited >= deadline)) {
    throw StallError(message +
                     " Look at those ranks; if they are only slow, raise DISTOPT_TIMEOUT_SECONDS.");
  }
  if (now < next_warning_) return;
  next_warning_ += ticks(limits_.warning);
  if (limits_.print_warnings && first_to_wait) {
    std::fprintf(stderr, "distopt: %s\n", message.c_str());
  }
}

void Watchdog::announce(const Failure& failure) {
  if (!network_) return;
  Notice notice{Notice::GaveUp, 0, 0, {}, {}, failure.cause};
  failure.reason.copy(notice.reason, sizeof notice.reason - 1);
  try {
    for (int rank = 0; rank < static_cast<int>(peers_.size()); ++rank) {
      if (rank != rank_) send(rank, notice);
    }
  } catch (const Error&) {
    // The network itself may be what failed. The job is aborted after this rank's grace.
  }
}

bool Watchdog::settled() {
  serve();
  return sent_.empty() && std::ranges::none_of(peers_, &Peer::asked);
}

void Watchdog::close() {
  if (listening_) network_->cancel_receive(*std::exchange(listening_, std::nullopt));
}

bool Watchdog::withdraw() {
  close();
  serve();
  return sent_.empty();
}

}  // namespace distopt
