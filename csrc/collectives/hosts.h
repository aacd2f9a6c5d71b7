// The algorithms for a job that spans hosts. Those of collectives.h turn to them by themselves.
#pragma once

#include <optional>

#include "collectives/collectives.h"
#include "transport/hierarchy.h"

namespace distopt::hosts {

// Whether each host may reduce its own ranks' values first. Integers that are scaled need 128 bits
// for a partial result, and a partial product of 16-bit floats leaves their range too easily.
bool reduces_by_host(DType dtype, const Reduction& reduction);

void allreduce(Hierarchy& hierarchy, const Stream& stream, DType dtype, const Reduction& reduction);
void reducescatter(Hierarchy& hierarchy, std::span<const Stream> streams, DType dtype,
                   const Reduction& reduction);
void broadcast(Hierarchy& hierarchy, const Stream& stream, int root);
void allgather(Hierarchy& hierarchy, std::span<const Stream> streams);

// Packets: small messages that are reduced in a logarithmic number of steps, whether or not the
// ranks agree on what they are.

bool fits_packet(const Hierarchy& hierarchy, const Stream& stream, DType dtype,
                 const Reduction& reduction);

// If all ranks pass one `fingerprint`, returns the sum of their `own`, and keeps the reduction
// of their streams for read_packet(). A stream must fit, and may be empty. No tensor is written,
// and the reduction's divisor and postscale need not be known yet.
std::optional<Totals> reduce_packets(Hierarchy& hierarchy, std::uint64_t fingerprint,
                                     const Totals& own, const Stream& stream, DType dtype,
                                     const Reduction& reduction);

void read_packet(Hierarchy& hierarchy, const Stream& stream, DType dtype,
                 const Reduction& reduction);

inline bool is_16_bit_float(DType dtype) {
  return dtype == DType::Float16 || dtype == DType::BFloat16;
}

}  // namespace distopt::hosts
