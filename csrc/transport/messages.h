// The transport over point-to-point messages, for ranks that share no memory.
#pragma once

#include <memory>

#include "transport/network.h"
#include "transport/transport.h"

namespace distopt {

std::unique_ptr<Transport> make_message_transport(std::shared_ptr<Network> network, int rank,
                                                  int size, bool crowded);

}  // namespace distopt
