// A process's one ZeroMQ socket, which all of its groups share.
//
// It is a ROUTER that listens, and connects to a peer at the first message for it. At the start
// each rank connects to one neighbour only. So someone sees any rank's end, and tells the others
// unless that rank has said goodbye.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/network.h"

namespace distopt::zeromq {

using Options = std::vector<std::pair<int, std::string>>;  // as zmq_setsockopt takes them

struct Setup {
  std::string module_path;  // pyzmq's extension module
  int rank, size;
  std::string address;  // to listen on
  Options listening, connecting;
  std::string credential;  // that a peer must show
};

// Some ranks of the mesh, with messages of their own. Peers are positions among those ranks.
class Channel : public Network {
 public:
  // The next message, whatever its size, if it comes in time. Throws if it cannot come any more.
  virtual std::optional<std::string> take(int peer, int tag, std::chrono::duration<double>) = 0;

  // Sends a copy.
  virtual void post(const std::string& bytes, int peer, int tag) = 0;

  virtual void drop_messages() = 0;
};

class Mesh {
 public:
  virtual ~Mesh() = default;

  // Where it listens, with the port that it got.
  virtual std::string address() const = 0;

  // Takes every rank's address.
  virtual void meet(std::vector<std::string> addresses) = 0;

  // All of `ranks` pass the same `id`, which is not 0. The channel keeps the mesh open.
  virtual std::shared_ptr<Channel> channel(std::uint64_t id, std::vector<int> ranks) = 0;

  // From now on that rank counts as vanished here, which ends all waits in its channels.
  virtual void lose(int rank) = 0;

  // Says goodbye to the peers. It sends and receives nothing afterwards.
  virtual void close() = 0;
};

std::shared_ptr<Mesh> make_mesh(Setup setup);

}  // namespace distopt::zeromq
