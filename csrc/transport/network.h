// Non-blocking messages between two ranks: all that the core needs of a messaging library.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

namespace distopt {

// Messages with one sender, receiver and tag arrive in order. Each user has tags of its own.
inline constexpr int kStepTags = 1024;
enum Tag : int {
  kWatchdogTag,
  kResumeTag,
  kDirectTags,
  kLocalTags = kDirectTags + kStepTags,
  kRailTags = kLocalTags + kStepTags
};

class Network {
 public:
  using Ticket = std::uintptr_t;
  static constexpr int kAnyone = -1;

  virtual ~Network() = default;

  // The buffer must stay valid until finished() has returned true, which also spends the ticket.
  // A message may be shorter than its receiver allows for. One receive at most is open for a
  // sender and a tag.
  virtual Ticket send(const void* data, std::size_t bytes, int peer, int tag) = 0;
  virtual Ticket receive(void* data, std::size_t bytes, int peer, int tag) = 0;
  virtual bool finished(Ticket ticket) = 0;
  virtual void cancel_receive(Ticket ticket) = 0;

  // Over TCP, Open MPI sends 64 KiB or more only after a handshake, which queues behind other data.
  virtual std::size_t largest_at_once() const { return 60 << 10; }

  // Sleeps between two calls of finished(). It may end early, as when something has arrived.
  virtual void pause(std::chrono::steady_clock::duration time) {
    std::this_thread::sleep_for(time);
  }

  // A peer that is known to have vanished. MPI's launchers end the job instead.
  virtual std::optional<int> lost() { return std::nullopt; }

  // Ends this process's use of the library. If `together`, that waits for all ranks to come here.
  virtual void finish(bool /*together*/) {}

  // Whether it can no longer touch the buffers of unfinished tickets.
  virtual bool is_closed() const { return false; }

  // Ends the processes of all ranks, whatever another thread is doing in the network. It may hang.
  virtual void abort(int status) = 0;
};

// What mpi4py knows of the MPI library that it has loaded.
struct MpiHandles {
  std::string module_path;   // mpi4py's extension module, through which the MPI_* symbols are found
  std::size_t handle_bytes;  // an int in the MPICH family, a pointer in Open MPI
  std::uintptr_t communicator;
  std::uintptr_t byte_type;
  int any_source;
};

std::shared_ptr<Network> make_mpi_network(const MpiHandles& handles);

}  // namespace distopt
