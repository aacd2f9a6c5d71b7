// The transport over point-to-point messages, for ranks that share no memory.
#pragma once

#include <memory>
#include <vector>

#include "transport/network.h"
#include "transport/transport.h"

namespace distopt {

// In a scatter() or multicast(), a rank may send fewer bytes than its peer is ready to receive,
// though not none.
class MessageTransport : public Transport {
 public:
  using Transport::Transport;

  // A scatter() in which every piece is the start of the outbox.
  virtual void multicast(Sizes sent, Sizes received) = 0;

  // Keeps the posted steps moving. MPI may do nothing unless it is called.
  virtual void advance() = 0;
};

// Which of a network's ranks a transport joins, and how.
struct Channel {
  std::vector<int> members;  // in the order of their ranks in the transport
  int first_tag;             // of kStepTags
  std::size_t piece_bytes;
  int steps_in_flight = kStepsInFlight;
};

// `rank` is this rank in the network.
std::unique_ptr<MessageTransport> make_message_transport(std::shared_ptr<Network> network, int rank,
                                                         Channel channel,
                                                         std::shared_ptr<Waiter> waiter);

}  // namespace distopt
