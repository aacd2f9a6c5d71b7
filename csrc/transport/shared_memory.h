// The transport for ranks on one host.
#pragma once

#include <memory>

#include "transport/transport.h"

namespace distopt {

// The size of the segment that `size` ranks share, and of their transport's pieces.
std::size_t shared_segment_bytes(int size);
std::size_t shared_piece_bytes(int size);

// Maps a segment from an open file, or from fresh memory if `fd` is -1.
std::shared_ptr<std::byte> map_shared_segment(int fd, int size);

// `segment` must start out as zeros.
std::unique_ptr<Transport> make_shared_memory_transport(std::shared_ptr<std::byte> segment,
                                                        int rank, int size,
                                                        std::shared_ptr<Waiter> waiter);

}  // namespace distopt
