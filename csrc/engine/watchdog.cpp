#include "engine/watchdog.h"

#include <cstdio>
#include <utility>

#include "engine/wording.h"
#include "errors.h"

namespace distopt {
namespace {

Clock::duration ticks(Seconds seconds) {
  return std::chrono::duration_cast<Clock::duration>(seconds);
}

std::string in_seconds(Seconds time) {
  char text[32];
  std::snprintf(text, sizeof text, time.count() < 10 ? "%.1f s" : "%.0f s", time.count());
  return text;
}

}  // namespace

Watchdog::Watchdog(std::shared_ptr<Network> network, int rank, std::vector<std::string> hosts,
                   Limits limits, HasRequest has_request)
    : network_(std::move(network)),
      rank_(rank),
      hosts_(std::move(hosts)),
      limits_(limits),
      has_request_(std::move(has_request)),
      peers_(hosts_.size()) {
  if (network_) listen();
}

void Watchdog::listen() {
  listening_ = network_->receive(&incoming_, sizeof incoming_, Network::kAnyone, kWatchdogTag);
}

void Watchdog::send(int peer, Note note) {
  note.sender = rank_;
  Sent& sent = sent_.emplace_back(note, 0);
  sent.ticket = network_->send(&sent.note, sizeof note, peer, kWatchdogTag);
}

void Watchdog::serve() {
  while (listening_ && network_->finished(*listening_)) {
    const Note note = incoming_;
    listen();
    Peer& peer = peers_.at(note.sender);
    peer.heard = Clock::now();
    if (note.type == Note::Probe) {
      send(note.sender, {Note::Answer, 0, note.key, has_request_(note.key), {}});
    } else if (note.type == Note::Answer) {
      peer.asked = false;
      peer.has_request = note.has_request;
    } else {
      failure_known_ = true;
      const std::string message = list_ranks({note.sender}, hosts_) + " gave up: " + note.reason;
      if (note.type == Note::Stall) throw StallError(message);
      throw Error(message);
    }
  }
  sent_.remove_if([&](const Sent& sent) { return network_->finished(sent.ticket); });
}

void Watchdog::watch(const Request* awaited, Clock::time_point since) {
  const Seconds period = std::min(limits_.warning, limits_.timeout.value_or(limits_.silence / 10));
  if (since != since_) {
    since_ = since;
    next_report_ = since + ticks(period);
    next_warning_ = since + ticks(limits_.warning);
    probed_ = false;
  }
  const Clock::time_point now = Clock::now();
  const Clock::duration time_to_answer = ticks(std::min(Seconds{2}, period / 2));
  if (!probed_ && now >= next_report_ - time_to_answer) {
    probe_all(awaited ? awaited->key : 0);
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

void Watchdog::probe_all(std::uint64_t key) {
  for (int rank = 0; probing_ && rank < static_cast<int>(peers_.size()); ++rank) {
    if (rank == rank_ || peers_[rank].asked) continue;
    peers_[rank].asked = true;
    send(rank, {Note::Probe, 0, key, false, {}});
  }
}

void Watchdog::report(const Request* awaited, Clock::time_point now) {
  std::vector<int> absent, silent;
  bool first_to_wait = true, silent_too_long = false;
  for (int rank = 0; rank < static_cast<int>(peers_.size()); ++rank) {
    const Peer& peer = peers_[rank];
    if (rank == rank_) continue;
    if (peer.asked && limits_.idle_ranks_answer) {
      silent.push_back(rank);
      const Seconds quiet = now - std::max(since_, peer.heard);
      silent_too_long |= quiet >= limits_.timeout.value_or(limits_.silence);
    } else if ((peer.asked || !peer.has_request) && !(awaited && awaited->done)) {
      absent.push_back(rank);
    } else if (rank < rank_) {
      first_to_wait = false;
    }
  }
  // A rank that has finished waits for as long as the others work.
  if (!awaited && silent.empty()) return;

  const Seconds waited = now - since_;
  std::string message = list_ranks({rank_}) + " has waited " + in_seconds(waited) +
                        (awaited ? " for " + title_of(*awaited) : " to exit") + ".";
  if (awaited && !absent.empty()) message += " Not there yet: " + list_ranks(absent, hosts_) + ".";
  if (!silent.empty()) {
    message += " Not answering (stopped, dead or cut off): " + list_ranks(silent, hosts_) + ".";
  } else if (absent.empty()) {
    message += " All ranks are there, but its data do not move.";
  }
  if (silent_too_long || (awaited && limits_.timeout && waited >= *limits_.timeout)) {
    throw StallError(message +
                     " Look at those ranks; if they are only slow, raise DISTOPT_TIMEOUT_SECONDS.");
  }
  if (now < next_warning_) return;
  next_warning_ += ticks(limits_.warning);
  if (limits_.print_warnings && first_to_wait) {
    std::fprintf(stderr, "distopt: %s\n", message.c_str());
  }
}

void Watchdog::announce_failure(const std::string& reason, bool stalled) {
  if (!network_ || std::exchange(failure_known_, true)) return;
  Note note{stalled ? Note::Stall : Note::Failure, 0, 0, false, {}};
  reason.copy(note.reason, sizeof note.reason - 1);
  try {
    for (int rank = 0; rank < static_cast<int>(peers_.size()); ++rank) {
      if (rank != rank_) send(rank, note);
    }
  } catch (const Error&) {
    // The network itself may be what failed. The job is aborted when this rank exits.
  }
}

bool Watchdog::settled() {
  serve();
  return sent_.empty() && std::ranges::none_of(peers_, &Peer::asked);
}

void Watchdog::close() {
  if (listening_) network_->cancel_receive(*std::exchange(listening_, std::nullopt));
}

}  // namespace distopt
