#include "transport/wiring.h"

#include "transport/messages.h"
#include "transport/shared_memory.h"

namespace distopt {

std::unique_ptr<Transport> make_transport(const Wiring& wiring) {
  if (wiring.size > 1 && wiring.segment_fd < 0) {
    return make_message_transport(wiring.network, wiring.rank, wiring.size, wiring.crowded);
  }
  return make_shared_memory_transport(map_shared_segment(wiring.segment_fd, wiring.size),
                                      wiring.rank, wiring.size, wiring.crowded);
}

}  // namespace distopt
