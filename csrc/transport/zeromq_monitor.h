// The thread that answers ZeroMQ's questions about newcomers, and hears of lost connections.
#pragma once

#include <functional>
#include <string>
#include <thread>

#include "transport/zeromq_library.h"

namespace distopt::zeromq {

class Monitor {
 public:
  // Admits those whose last credential is `credential`: PLAIN's password, or CURVE's public key.
  // Calls `on_close` with the address of each connection of `socket` that ends or is refused, and
  // with an empty one at least every 50 ms. Make it before `socket` binds, and destroy it after
  // `context` has ended.
  Monitor(const Library& zmq, void* context, void* socket, std::string credential,
          std::function<void(const std::string&)> on_close);

 private:
  void answer();
  std::string read_event();

  const Library& zmq_;
  const std::string credential_;
  void* questions_;  // by ZAP, ZeroMQ's authentication protocol
  void* events_;
  std::jthread thread_;
};

}  // namespace distopt::zeromq
