// Each leader merges the packets of its host. Leaders then merge theirs by recursive doubling: in
// step k, those whose numbers differ in bit k swap what they have. Where the hosts are not a power
// of two, the surplus ones hand their packets to a partner first, and get the result at the end.
//
// Both sides of a swap put the lower host's packet first, so they compute the same bits. 16-bit
// floats stay in float32 until the end.
#include <bit>

#include "collectives/hosts.h"
#include "kernels/conversions.h"

namespace distopt::hosts {
namespace {

struct Header {
  std::uint64_t fingerprint;
  std::uint64_t bytes;  // of the values that follow
  std::uint64_t alike;
  Totals totals;
};
constexpr std::size_t kHeaderBytes = kCacheLine;
static_assert(sizeof(Header) <= kHeaderBytes);

Header header_of(const std::byte* packet) {
  Header header;
  std::memcpy(&header, packet, sizeof header);
  return header;
}

std::size_t bytes_of(const std::byte* packet) { return kHeaderBytes + header_of(packet).bytes; }

DType in_packet(DType dtype) { return is_16_bit_float(dtype) ? DType::Float32 : dtype; }

std::size_t count_of(const Stream& stream, DType dtype) { return stream.bytes() / size_of(dtype); }

// One of `packets` is this rank's, so if all are alike then `dtype` is that of all. `to` may be
// one.
void merge(Inbox packets, std::byte* to, DType dtype, const Reduction& reduction) {
  Header total = header_of(packets[0]);
  std::vector<const std::byte*> sources{packets[0] + kHeaderBytes};
  for (const std::byte* packet : packets.subspan(1)) {
    const Header next = header_of(packet);
    total.alike &= next.alike && next.fingerprint == total.fingerprint && next.bytes == total.bytes;
    total.totals.add(next.totals);
    sources.push_back(packet + kHeaderBytes);
  }
  if (!total.alike) total.bytes = 0;
  if (total.bytes) {
    kernels().reduce({reduction, dtype, sources.data(), static_cast<int>(sources.size()),
                      total.bytes / size_of(dtype), to + kHeaderBytes, nullptr});
  }
  std::memcpy(to, &total, sizeof total);
}

void merge_between_leaders(Hierarchy& hierarchy, DType dtype, ReduceOp op) {
  MessageTransport& rail = *hierarchy.rail;
  std::byte* own = hierarchy.packet.data();
  std::vector<std::size_t> sent(rail.size), received(rail.size);
  enum Gets { kNothing, kToMerge, kTheResult };

  // Every leader takes every step, if only to count it.
  const auto step = [&](int peer, bool sends, Gets gets) {
    if (peer >= rail.size) peer = rail.rank, sends = false, gets = kNothing;
    sent[peer] = sends ? bytes_of(own) : 0;
    received[peer] = gets == kNothing ? 0 : hierarchy.packet.size();
    std::memcpy(rail.outbox(), own, sent[peer]);
    rail.multicast(sent, received);
    const std::byte* other = rail.receive()[peer];
    if (gets == kTheResult) std::memcpy(own, other, bytes_of(other));
    if (gets == kToMerge) {
      const std::byte* pair[] = {own, other};
      if (peer < rail.rank) std::swap(pair[0], pair[1]);
      merge(pair, own, dtype, {.op = op});
    }
    rail.release();
    sent[peer] = received[peer] = 0;
  };

  const int core = std::bit_floor(static_cast<unsigned>(rail.size));
  const bool is_surplus = rail.rank >= core;
  step(rail.rank ^ core, is_surplus, is_surplus ? kNothing : kToMerge);
  for (int bit = 1; bit < core; bit *= 2) {
    step(rail.rank ^ bit, !is_surplus, is_surplus ? kNothing : kToMerge);
  }
  step(rail.rank ^ core, !is_surplus, is_surplus ? kTheResult : kNothing);
}

}  // namespace

bool fits_packet(const Hierarchy& hierarchy, const Stream& stream, DType dtype,
                 const Reduction& reduction) {
  const std::size_t bytes = count_of(stream, dtype) * size_of(in_packet(dtype));
  return kHeaderBytes + bytes <= hierarchy.packet.size() &&
         reduces_by_host(in_packet(dtype), reduction);
}

std::optional<Totals> reduce_packets(Hierarchy& hierarchy, std::uint64_t fingerprint,
                                     const Totals& own, const Stream& stream, DType dtype,
                                     const Reduction& reduction) {
  Transport& local = *hierarchy.local;
  const bool leads = local.rank == 0;
  std::byte* packet = hierarchy.packet.data();

  std::byte* outbox = local.outbox();
  const std::size_t count = count_of(stream, dtype);
  const Header header{fingerprint, count * size_of(in_packet(dtype)), true, own};
  std::memcpy(outbox, &header, sizeof header);
  if (is_16_bit_float(dtype)) {
    stream.read(0, stream.bytes(), packet);
    conversions().widen({DType::Float32, dtype, packet, outbox + kHeaderBytes, count});
  } else {
    stream.read(0, stream.bytes(), outbox + kHeaderBytes);
  }
  std::vector<std::size_t> sizes(local.size);
  sizes[0] = bytes_of(outbox);
  local.scatter(sizes, std::vector<std::size_t>(local.size, leads ? hierarchy.packet.size() : 0));
  const Inbox packets = local.receive();
  if (leads) merge(packets, packet, in_packet(dtype), {reduction.op, reduction.prescale});
  local.release();

  if (leads) merge_between_leaders(hierarchy, in_packet(dtype), reduction.op);
  outbox = local.outbox();
  if (leads) std::memcpy(outbox, packet, bytes_of(packet));
  sizes[0] = hierarchy.packet.size();
  local.share(sizes);
  const std::byte* result = local.receive()[0];
  if (!leads) std::memcpy(packet, result, bytes_of(result));
  local.release();

  const Header total = header_of(packet);
  return total.alike ? std::optional(total.totals) : std::nullopt;
}

void read_packet(Hierarchy& hierarchy, const Stream& stream, DType dtype,
                 const Reduction& reduction) {
  std::byte* values = hierarchy.packet.data() + kHeaderBytes;
  const std::size_t count = count_of(stream, dtype);
  const Reduction rest{reduction.op, 1, reduction.postscale, reduction.divisor};
  kernels().reduce({rest, in_packet(dtype), &values, 1, count, values, nullptr});
  if (!is_16_bit_float(dtype)) return stream.write(0, stream.bytes(), values);
  std::vector<std::byte> rounded(stream.bytes());
  conversions().narrow({DType::Float32, dtype, values, rounded.data(), count});
  stream.write(0, stream.bytes(), rounded.data());
}

}  // namespace distopt::hosts
