// Non-blocking messages between two ranks: all that the core needs of a messaging library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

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
  // A message may be shorter than its receiver allows for.
  virtual Ticket send(const void* data, std::size_t bytes, int peer, int tag) = 0;
  virtual Ticket receive(void* data, std::size_t bytes, int peer, int tag) = 0;
  virtual bool finished(Ticket ticket) = 0;
  virtual void cancel_receive(Ticket ticket) = 0;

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
