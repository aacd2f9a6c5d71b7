// Calls the libzmq that pyzmq has loaded, without its headers.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace distopt::zeromq {

enum SocketType { kPair = 0, kRep = 4, kRouter = 6 };
enum Flag { kDontWait = 1, kSendMore = 2 };
enum Option { kDescriptor = 14, kLinger = 17, kLastEndpoint = 32, kConnectRoutingId = 61 };
enum Event { kConnected = 0x1, kAccepted = 0x20, kClosed = 0x80, kDisconnected = 0x200 };

struct alignas(8) RawMessage {
  std::byte opaque[64];
};

struct PollItem {
  void* socket;
  int descriptor = 0;
  short events = 1, found = 0;  // 1 is input
};

// The functions have libzmq's names, less the prefix.
struct Library {
  // `module_path` is pyzmq's extension module.
  explicit Library(const std::string& module_path);

  // Returns `result` unless that is -1.
  int check(int result, const std::string& attempt) const;

  void* (*ctx_new)();
  int (*ctx_term)(void*);
  void* (*socket)(void*, int);
  int (*close)(void*);
  int (*setsockopt)(void*, int, const void*, std::size_t);
  int (*getsockopt)(void*, int, void*, std::size_t*);
  int (*bind)(void*, const char*);
  int (*connect)(void*, const char*);
  int (*socket_monitor)(void*, const char*, int);
  int (*poll)(PollItem*, int, long);
  int (*send)(void*, const void*, std::size_t, int);
  int (*msg_init)(RawMessage*);
  int (*msg_init_data)(RawMessage*, void*, std::size_t, void (*)(void*, void*), void*);
  int (*msg_send)(RawMessage*, void*, int);
  int (*msg_recv)(RawMessage*, void*, int);
  int (*msg_close)(RawMessage*);
  int (*msg_move)(RawMessage*, RawMessage*);
  void* (*msg_data)(RawMessage*);
  std::size_t (*msg_size)(const RawMessage*);
  int (*msg_more)(const RawMessage*);
  const char* (*strerror)(int);
};

// One part of a received message.
class Frame {
 public:
  explicit Frame(const Library& zmq) : zmq_(zmq) { zmq_.msg_init(&raw_); }
  Frame(Frame&& other) : Frame(other.zmq_) { zmq_.msg_move(&raw_, &other.raw_); }
  ~Frame() { zmq_.msg_close(&raw_); }

  // False if nothing has arrived.
  bool receive(void* socket);
  bool has_more() const { return zmq_.msg_more(&raw_); }
  std::string_view bytes() {
    return {static_cast<char*>(zmq_.msg_data(&raw_)), zmq_.msg_size(&raw_)};
  }

 private:
  const Library& zmq_;
  RawMessage raw_;
};

}  // namespace distopt::zeromq
