#include "transport/zeromq_mesh.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "errors.h"
#include "transport/waiter.h"
#include "transport/zeromq_library.h"
#include "transport/zeromq_monitor.h"

namespace distopt::zeromq {
namespace {

using namespace std::chrono_literals;

// Up to here a copy costs less than a frame of its own, which ZeroMQ then sends where it lies.
constexpr std::size_t kLargestCopy = 8 << 10;
constexpr auto kLongestFinish = 30s, kLongestGoodbye = 2s;

// What every message starts with.
struct Envelope {
  std::uint64_t channel;
  std::int32_t tag, sender;
  auto operator<=>(const Envelope&) const = default;
};

// The tags of channel 0, whose messages hold one number.
enum Control : int { kHello, kGoodbye, kLost, kAbort };
constexpr int kFinishTag = -1;

struct Message {
  Frame frame;
  std::size_t offset;
  std::string_view bytes() { return frame.bytes().substr(offset); }
};

// What a ticket points to. Ticket 0 is a send that has finished.
struct Pending {
  explicit Pending(int peer) : peer(peer) {}
  Pending(Envelope awaited, void* data, std::size_t bytes)
      : peer(awaited.sender), awaited(awaited), data(data), bytes(bytes) {}

  int peer;
  std::optional<Envelope> awaited;  // for a receive
  void* data = nullptr;
  std::size_t bytes = 0;
  std::atomic<bool> has_left = false;
};

class Socket final : public Mesh, public std::enable_shared_from_this<Socket> {
 public:
  explicit Socket(Setup setup)
      : rank(setup.rank), zmq_(setup.module_path), peers_(setup.size), context_(zmq_.ctx_new()) {
    socket_ = zmq_.socket(context_, kRouter);
    zmq_.check(socket_ ? 0 : -1, "make a socket");
    const Lock lock(mutex_);
    monitor_.emplace(zmq_, context_, socket_, std::move(setup.credential),
                     [this](const std::string& address) { on_close(address); });
    connecting_ = std::move(setup.connecting);
    configure(setup.listening);
  }

  ~Socket() override { close(); }

  void listen(const std::string& address) {
    const Lock lock(mutex_);
    zmq_.check(zmq_.bind(socket_, address.c_str()), "listen on " + address);
    configure(connecting_);  // a listener keeps the options that it was made with
    char text[1024];
    std::size_t length = sizeof text, one_int = sizeof descriptor_;
    zmq_.check(zmq_.getsockopt(socket_, kLastEndpoint, text, &length), "tell its address");
    zmq_.check(zmq_.getsockopt(socket_, kDescriptor, &descriptor_, &one_int), "be waited for");
    address_ = text;
  }

  std::string address() const override { return address_; }

  void meet(std::vector<std::string> addresses) override {
    const Lock lock(mutex_);
    for (int peer = 0; peer < size(); ++peer) peers_[peer].address = std::move(addresses.at(peer));
    const int neighbour = (rank + size() - 1) % size();
    connect(neighbour);
    tell(peers_[neighbour].route, kHello, 0);
  }

  std::shared_ptr<Channel> channel(std::uint64_t id, std::vector<int> ranks) override;

  Network::Ticket send(std::uint64_t channel, int tag, int peer, const void* data,
                       std::size_t bytes, bool may_borrow) {
    const Lock lock(mutex_);
    const Envelope envelope{channel, tag, rank};
    if (!socket_ || has_ended(peer)) return 0;
    if (!may_borrow || bytes <= kLargestCopy) {
      send_copy(route_to(peer), envelope, data, bytes);
      return 0;
    }
    auto* pending = new Pending(peer);
    lend(route_to(peer), envelope, data, bytes, *pending);
    return reinterpret_cast<Network::Ticket>(pending);
  }

  // The oldest such message. With kAnyone for the sender, that of the lowest rank that has one.
  std::optional<Message> take(const Envelope& wanted) {
    const Lock lock(mutex_);
    do {
      const auto found = arrived_.lower_bound(wanted);
      if (found == arrived_.end()) continue;
      const auto [channel, tag, sender] = found->first;
      const bool is_from = sender == wanted.sender || wanted.sender == Network::kAnyone;
      if (channel == wanted.channel && tag == wanted.tag && is_from) {
        return std::move(arrived_.extract(found).mapped());
      }
    } while (receive_one());
    return std::nullopt;
  }

  // May return early. Another thread's call can use up the signal, so keep `longest` short.
  void await_news(Clock::duration longest) const {
    pollfd signal{descriptor_, POLLIN, 0};
    const timespec time{0,
                        std::chrono::nanoseconds(std::min<Clock::duration>(longest, 10ms)).count()};
    ppoll(&signal, 1, &time, nullptr);
  }

  void drop_messages(std::uint64_t channel) {
    const Lock lock(mutex_);
    std::erase_if(arrived_, [&](const auto& entry) { return entry.first.channel == channel; });
  }

  // The first to have vanished.
  std::optional<int> lost_among(const std::vector<int>& ranks) {
    if (!has_lost_any_) return std::nullopt;
    const Lock lock(mutex_);
    for (const int peer : lost_) {
      if (const auto at = std::ranges::find(ranks, peer); at != ranks.end()) {
        return at - ranks.begin();
      }
    }
    return std::nullopt;
  }

  void lose(int peer) override {
    const Lock lock(mutex_);
    if (peer >= 0 && peer < size()) note_loss(peer);
  }

  bool is_closed() const { return is_closed_; }

  bool cannot_be_reached(int peer) {
    const Lock lock(mutex_);
    return !socket_ || has_ended(peer);
  }

  [[noreturn]] void abort(int status) {
    {
      const Lock lock(mutex_);
      tell_all(kAbort, status);
    }
    close();
    std::_Exit(status);
  }

  // Returns once what was sent has left. ZeroMQ's own linger would also wait for a peer that has
  // just closed its end.
  void close() override {
    std::call_once(closing_, [this] {
      std::unique_lock lock(mutex_);
      static constexpr std::int32_t kNoNumber = 0;
      std::list<Pending> goodbyes;
      for (const auto& [route, peer] : routes_) {
        lend(route, {0, kGoodbye, rank}, &kNoNumber, sizeof kNoNumber, goodbyes.emplace_back(peer));
      }
      const auto is_over = [this](const Pending& sent) {
        return sent.has_left || has_ended(sent.peer);
      };
      for (const auto end = Clock::now() + kLongestGoodbye;
           !std::ranges::all_of(goodbyes, is_over) && Clock::now() < end;) {
        lock.unlock();
        std::this_thread::sleep_for(200us);
        lock.lock();
        while (receive_one()) continue;
      }
      zmq_.socket_monitor(socket_, nullptr, 0);
      zmq_.close(std::exchange(socket_, nullptr));
      lock.unlock();
      while (zmq_.ctx_term(context_) == -1 && errno == EINTR) continue;
      monitor_.reset();
      is_closed_ = true;
    });
  }

  const int rank;

 private:
  using Lock = std::lock_guard<std::mutex>;

  struct Peer {
    std::string address;
    std::string route;  // never changes once it is used, so that messages keep their order
    bool has_said_goodbye = false, is_lost = false;
  };

  int size() const { return peers_.size(); }
  bool has_ended(int peer) const { return peers_[peer].has_said_goodbye || peers_[peer].is_lost; }

  void configure(const Options& options) {
    for (const auto& [option, value] : options) {
      zmq_.check(zmq_.setsockopt(socket_, option, value.data(), value.size()),
                 "set its option " + std::to_string(option));
    }
  }

  void connect(int peer) {
    const std::string &route = peers_[peer].route = "rank " + std::to_string(peer),
                      &address = peers_[peer].address;
    configure({{kConnectRoutingId, route}});
    zmq_.check(zmq_.connect(socket_, address.c_str()), "connect to " + address);
    routes_[route] = peer;
    connected_to_[address] = peer;
  }

  const std::string& route_to(int peer) {
    if (peers_[peer].route.empty()) connect(peer);
    return peers_[peer].route;
  }

  bool put(const void* data, std::size_t bytes, int flags) {
    while (zmq_.send(socket_, data, bytes, flags | kDontWait) == -1) {
      if (errno != EINTR) return false;
    }
    return true;
  }

  // False if that connection has ended, which the monitor reports.
  bool begin_message(const std::string& route) {
    return put(route.data(), route.size(), kSendMore);
  }

  void send_copy(const std::string& route, Envelope envelope, const void* data, std::size_t bytes) {
    std::string whole(reinterpret_cast<const char*>(&envelope), sizeof envelope);
    whole.append(static_cast<const char*>(data), bytes);
    if (begin_message(route)) put(whole.data(), whole.size(), 0);
  }

  // ZeroMQ sends the data where they lie, and then marks `pending`.
  void lend(const std::string& route, Envelope envelope, const void* data, std::size_t bytes,
            Pending& pending) {
    pending.has_left = !begin_message(route);
    if (pending.has_left) return;
    put(&envelope, sizeof envelope, kSendMore);
    const auto on_sent = [](void*, void* sent) { static_cast<Pending*>(sent)->has_left = true; };
    RawMessage message;
    zmq_.msg_init_data(&message, const_cast<void*>(data), bytes, on_sent, &pending);
    while (zmq_.msg_send(&message, socket_, kDontWait) == -1 && errno == EINTR) continue;
  }

  void tell(const std::string& route, Control what, std::int32_t number) {
    send_copy(route, {0, what, rank}, &number, sizeof number);
  }

  void tell_all(Control what, int number) {
    for (int peer = 0; socket_ && peer < size(); ++peer) {
      if (peer != rank && !has_ended(peer)) tell(route_to(peer), what, number);
    }
  }

  // A message that is not of this form is dropped.
  bool receive_one() {
    Frame route(zmq_), frame(zmq_);
    if (!socket_ || !route.receive(socket_)) return false;
    Envelope envelope{0, 0, -1};
    std::size_t offset = sizeof envelope;
    frame.receive(socket_);
    if (frame.bytes().size() >= offset) std::memcpy(&envelope, frame.bytes().data(), offset);
    for (; frame.has_more(); offset = 0) frame.receive(socket_);
    if (envelope.sender < 0 || envelope.sender >= size()) return true;

    if (!routes_.contains(route.bytes())) {
      const std::string& known = routes_.emplace(route.bytes(), envelope.sender).first->first;
      if (peers_[envelope.sender].route.empty()) peers_[envelope.sender].route = known;
    }
    Message message{std::move(frame), offset};
    if (envelope.channel) {
      arrived_.emplace(envelope, std::move(message));
    } else if (std::int32_t number; message.bytes().size() == sizeof number) {
      std::memcpy(&number, message.bytes().data(), sizeof number);
      if (envelope.tag == kGoodbye) peers_[envelope.sender].has_said_goodbye = true;
      if (envelope.tag == kLost && number >= 0 && number < size()) note_loss(number);
      if (envelope.tag == kAbort) std::_Exit(number);
    }
    return true;
  }

  void note_loss(int peer) {
    if (!std::exchange(peers_[peer].is_lost, true)) lost_.push_back(peer);
    has_lost_any_ = true;
  }

  void on_close(const std::string& address) {
    const Lock lock(mutex_);
    while (receive_one()) continue;  // a goodbye comes before the end of its connection
    const auto found = connected_to_.find(address);
    if (found == connected_to_.end() || has_ended(found->second)) return;
    note_loss(found->second);
    try {
      if (lost_.size() == 1) tell_all(kLost, found->second);
    } catch (const Error&) {
      // The others then find this rank silent.
    }
  }

  const Library zmq_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::map<std::string, int, std::less<>> routes_;  // of all connections, whoever has made them
  std::map<std::string, int> connected_to_;
  std::multimap<Envelope, Message> arrived_;
  std::vector<int> lost_;
  std::atomic<bool> has_lost_any_ = false, is_closed_ = false;
  Options connecting_;
  std::string address_;
  void* const context_;
  void* socket_;
  int descriptor_ = -1;
  std::once_flag closing_;
  std::optional<Monitor> monitor_;
};

class Members final : public Channel {
 public:
  Members(std::shared_ptr<Socket> socket, std::uint64_t id, std::vector<int> ranks)
      : socket_(std::move(socket)), id_(id), ranks_(std::move(ranks)) {}

  Ticket send(const void* data, std::size_t bytes, int peer, int tag) override {
    return socket_->send(id_, tag, ranks_[peer], data, bytes, true);
  }

  void post(const std::string& bytes, int peer, int tag) override {
    socket_->send(id_, tag, ranks_.at(peer), bytes.data(), bytes.size(), false);
  }

  Ticket receive(void* data, std::size_t bytes, int peer, int tag) override {
    const Envelope awaited{id_, tag, peer == kAnyone ? kAnyone : ranks_[peer]};
    return reinterpret_cast<Ticket>(new Pending(awaited, data, bytes));
  }

  bool finished(Ticket ticket) override {
    auto* pending = reinterpret_cast<Pending*>(ticket);
    if (!pending) return true;
    if (pending->awaited) {
      std::optional<Message> message = socket_->take(*pending->awaited);
      if (!message) return false;
      if (message->bytes().size() > pending->bytes) {
        throw Error("a message is longer than agreed. Run the same distopt on all ranks");
      }
      std::ranges::copy(message->bytes(), static_cast<char*>(pending->data));
    } else if (!pending->has_left) {
      return socket_->cannot_be_reached(pending->peer);  // ZeroMQ may still write to `pending`
    }
    delete pending;
    return true;
  }

  void cancel_receive(Ticket ticket) override { delete reinterpret_cast<Pending*>(ticket); }

  std::size_t largest_at_once() const override { return SIZE_MAX; }

  void pause(Clock::duration longest) override { socket_->await_news(longest); }

  std::optional<int> lost() override { return socket_->lost_among(ranks_); }

  std::optional<std::string> take(int peer, int tag, std::chrono::duration<double> time) override {
    for (const auto end = Clock::now() + time;; socket_->await_news(10ms)) {
      const int sender = peer == kAnyone ? kAnyone : ranks_.at(peer);
      const bool has_ended = peer != kAnyone && socket_->cannot_be_reached(sender);
      if (auto message = socket_->take({id_, tag, sender})) {
        return std::string(message->bytes());
      }
      if (const std::optional<int> vanished = lost(); vanished || has_ended) {
        throw LostError(
            "rank " + std::to_string(ranks_[vanished.value_or(peer)]) +
            " has ended or cannot be reached, while the ranks were connecting. Look at its "
            "output, and at whether a firewall stands between the hosts.");
      }
      if (Clock::now() >= end) return std::nullopt;
    }
  }

  void drop_messages() override { socket_->drop_messages(id_); }

  bool is_closed() const override { return socket_->is_closed(); }

  void abort(int status) override { socket_->abort(status); }

  void finish(bool together) override {
    const int size = ranks_.size(), own = std::ranges::find(ranks_, socket_->rank) - ranks_.begin();
    try {
      for (int distance = 1; together && distance < size; distance *= 2) {
        post("", (own + size - distance) % size, kFinishTag);
        together = take((own + distance) % size, kFinishTag, kLongestFinish).has_value();
      }
    } catch (const Error&) {
      // One that has ended has nothing to lose any more.
    }
    socket_->close();
  }

 private:
  const std::shared_ptr<Socket> socket_;
  const std::uint64_t id_;
  const std::vector<int> ranks_;
};

std::shared_ptr<Channel> Socket::channel(std::uint64_t id, std::vector<int> ranks) {
  return std::make_shared<Members>(shared_from_this(), id, std::move(ranks));
}

}  // namespace

std::shared_ptr<Mesh> make_mesh(Setup setup) {
  const std::string address = setup.address;
  // A forked child has none of its threads, and must not speak for its parent.
  const std::shared_ptr<Socket> socket(new Socket(std::move(setup)),
                                       [owner = getpid()](Socket* own) {
                                         if (getpid() == owner) delete own;
                                       });
  socket->listen(address);
  return socket;
}

}  // namespace distopt::zeromq
