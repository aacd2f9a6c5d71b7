#include "transport/zeromq_monitor.h"

#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace distopt::zeromq {
namespace {

constexpr char kEventsAddress[] = "inproc://events";
constexpr long kIntervalMilliseconds = 50;

// A forked child, such as a data loader's worker, closes these. It would otherwise keep its
// parent's connections open, and hide that parent's death.
class Connections {
 public:
  static void add(int descriptor) {
    static const int once = pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); }, let_go);
    (void)once;
    const std::lock_guard lock(mutex_);
    if (const ino_t inode = socket_at(descriptor)) inodes_[descriptor] = inode;
  }

 private:
  static ino_t socket_at(int descriptor) {
    struct stat file;
    return !fstat(descriptor, &file) && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
  }

  static void let_go() {
    for (const auto& [descriptor, inode] : inodes_) {
      if (socket_at(descriptor) == inode) close(descriptor);
    }
    mutex_.unlock();
  }

  static inline std::mutex mutex_;
  static inline auto& inodes_ = *new std::map<int, ino_t>;
};

std::vector<std::string> receive_all(const Library& zmq, void* socket) {
  std::vector<std::string> parts;
  for (Frame frame(zmq); (parts.empty() || frame.has_more()) && frame.receive(socket);) {
    parts.emplace_back(frame.bytes());
  }
  return parts;
}

// Takes as long wherever they differ.
bool is_same_secret(const std::string& a, const std::string& b) {
  unsigned difference = a.size() != b.size();
  for (std::size_t i = 0; i < a.size() && i < b.size(); ++i) difference |= a[i] ^ b[i];
  return !difference;
}

}  // namespace

Monitor::Monitor(const Library& zmq, void* context, void* socket, std::string credential,
                 std::function<void(const std::string&)> on_close)
    : zmq_(zmq),
      credential_(std::move(credential)),
      questions_(zmq.socket(context, kRep)),
      events_(zmq.socket(context, kPair)) {
  zmq.check(zmq.bind(questions_, "inproc://zeromq.zap.01"), "check who connects");
  const int wanted = kConnected | kAccepted | kClosed | kDisconnected;
  zmq.check(zmq.socket_monitor(socket, kEventsAddress, wanted), "watch its connections");
  zmq.check(zmq.connect(events_, kEventsAddress), "watch its connections");
  thread_ = std::jthread([this, on_close = std::move(on_close)] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    PollItem items[] = {{questions_}, {events_}};
    while (zmq_.poll(items, 2, kIntervalMilliseconds) != -1 || errno == EINTR) {
      if (items[0].found) answer();
      on_close(items[1].found ? read_event() : "");
    }
    const int at_once = 0;
    for (const PollItem& item : items) {
      zmq_.setsockopt(item.socket, kLinger, &at_once, sizeof at_once);
      zmq_.close(item.socket);
    }
  });
}

void Monitor::answer() {
  const std::vector<std::string> question = receive_all(zmq_, questions_);
  if (question.size() < 2) return;
  const bool admits = question.size() > 6 && is_same_secret(question.back(), credential_);
  // The version, the question's number, a status and its text, a user, and metadata.
  for (const std::string& part : {question[0], question[1], std::string(admits ? "200" : "400"),
                                  std::string(), std::string()}) {
    zmq_.send(questions_, part.data(), part.size(), kSendMore);
  }
  zmq_.send(questions_, "", 0, 0);
}

std::string Monitor::read_event() {
  const std::vector<std::string> parts = receive_all(zmq_, events_);
  if (parts.size() != 2) return "";
  std::uint16_t event;
  std::int32_t descriptor;
  std::memcpy(&event, parts[0].data(), sizeof event);
  std::memcpy(&descriptor, parts[0].data() + sizeof event, sizeof descriptor);
  if (event != kConnected && event != kAccepted) return parts[1];
  Connections::add(descriptor);
  return "";
}

}  // namespace distopt::zeromq
