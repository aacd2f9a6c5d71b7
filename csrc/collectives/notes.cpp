// Each leader merges the notes of its host. Leaders then merge theirs by recursive doubling: in
// step k, those whose numbers differ in bit k swap what they have. Where the hosts are not a power
// of two, the surplus ones hand their notes to a partner first, and get the result at the end.
//
// Both sides of a swap put the lower host's note first, so they compute the same bits. 16-bit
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
  Tally sums;
};
constexpr std::size_t kHeaderBytes = kCacheLine;
static_assert(sizeof(Header) <= kHeaderBytes);

Header header_of(const std::byte* note) {
  Header header;
  std::memcpy(&header, note, sizeof header);
  return header;
}

std::size_t bytes_of(const std::byte* note) { return kHeaderBytes + header_of(note).bytes; }

DType in_note(DType dtype) { return is_16_bit_float(dtype) ? DType::Float32 : dtype; }

std::size_t count_of(const Stream& stream, DType dtype) { return stream.bytes() / size_of(dtype); }

// One of `notes` is this rank's, so if all are alike then `dtype` is that of all. `to` may be one.
void merge(Inbox notes, std::byte* to, DType dtype, const Reduction& reduction) {
  Header total = header_of(notes[0]);
  std::vector<const std::byte*> sources{notes[0] + kHeaderBytes};
  for (const std::byte* note : notes.subspan(1)) {
    const Header next = header_of(note);
    total.alike &= next.alike && next.fingerprint == total.fingerprint && next.bytes == total.bytes;
    for (std::size_t i = 0; i < total.sums.size(); ++i) total.sums[i] += next.sums[i];
    sources.push_back(note + kHeaderBytes);
  }
  if (!total.alike) total.bytes = 0;
  if (total.bytes) {
    kernels().reduce({reduction, dtype, sources.data(), static_cast<int>(sources.size()),
                      total.bytes / size_of(dtype), to + kHeaderBytes, nullptr});
  }
  std::memcpy(to, &total, sizeof total);
}

void merge_between_leaders(Hierarchy& hierarchy, DType dtype, ReduceOp op) {
  MessageTransport& lane = *hierarchy.lane;
  std::byte* own = hierarchy.note.data();
  std::vector<std::size_t> sent(lane.size), received(lane.size);
  enum Gets { kNothing, kToMerge, kTheResult };

  // Every leader takes every step, if only to count it.
  const auto step = [&](int peer, bool sends, Gets gets) {
    if (peer >= lane.size) peer = lane.rank, sends = false, gets = kNothing;
    sent[peer] = sends ? bytes_of(own) : 0;
    received[peer] = gets == kNothing ? 0 : hierarchy.note.size();
    std::memcpy(lane.outbox(), own, sent[peer]);
    lane.multicast(sent, received);
    const std::byte* other = lane.receive()[peer];
    if (gets == kTheResult) std::memcpy(own, other, bytes_of(other));
    if (gets == kToMerge) {
      const std::byte* pair[] = {own, other};
      if (peer < lane.rank) std::swap(pair[0], pair[1]);
      merge(pair, own, dtype, {.op = op});
    }
    lane.release();
    sent[peer] = received[peer] = 0;
  };

  const int core = std::bit_floor(static_cast<unsigned>(lane.size));
  const bool is_surplus = lane.rank >= core;
  step(lane.rank ^ core, is_surplus, is_surplus ? kNothing : kToMerge);
  for (int bit = 1; bit < core; bit *= 2) {
    step(lane.rank ^ bit, !is_surplus, is_surplus ? kNothing : kToMerge);
  }
  step(lane.rank ^ core, !is_surplus, is_surplus ? kTheResult : kNothing);
}

}  // namespace

bool fits_note(const Hierarchy& hierarchy, const Stream& stream, DType dtype,
               const Reduction& reduction) {
  const std::size_t bytes = count_of(stream, dtype) * size_of(in_note(dtype));
  return kHeaderBytes + bytes <= hierarchy.note.size() &&
         reduces_by_host(in_note(dtype), reduction);
}

std::optional<Tally> reduce_notes(Hierarchy& hierarchy, std::uint64_t fingerprint,
                                  const Tally& sums, const Stream& stream, DType dtype,
                                  const Reduction& reduction) {
  Transport& local = *hierarchy.local;
  const bool leads = local.rank == 0;
  std::byte* note = hierarchy.note.data();

  std::byte* outbox = local.outbox();
  const std::size_t count = count_of(stream, dtype);
  const Header header{fingerprint, count * size_of(in_note(dtype)), true, sums};
  std::memcpy(outbox, &header, sizeof header);
  if (is_16_bit_float(dtype)) {
    stream.read(0, stream.bytes(), note);
    conversions().widen({DType::Float32, dtype, note, outbox + kHeaderBytes, count});
  } else {
    stream.read(0, stream.bytes(), outbox + kHeaderBytes);
  }
  std::vector<std::size_t> sizes(local.size);
  sizes[0] = bytes_of(outbox);
  local.scatter(sizes, std::vector<std::size_t>(local.size, leads ? hierarchy.note.size() : 0));
  const Inbox notes = local.receive();
  if (leads) merge(notes, note, in_note(dtype), {reduction.op, reduction.prescale});
  local.release();

  if (leads) merge_between_leaders(hierarchy, in_note(dtype), reduction.op);
  outbox = local.outbox();
  if (leads) std::memcpy(outbox, note, bytes_of(note));
  sizes[0] = hierarchy.note.size();
  local.share(sizes);
  const std::byte* result = local.receive()[0];
  if (!leads) std::memcpy(note, result, bytes_of(result));
  local.release();

  const Header total = header_of(note);
  return total.alike ? std::optional(total.sums) : std::nullopt;
}

void read_note(Hierarchy& hierarchy, const Stream& stream, DType dtype,
               const Reduction& reduction) {
  std::byte* values = hierarchy.note.data() + kHeaderBytes;
  const std::size_t count = count_of(stream, dtype);
  const Reduction rest{reduction.op, 1, reduction.postscale, reduction.divisor};
  kernels().reduce({rest, in_note(dtype), &values, 1, count, values, nullptr});
  if (!is_16_bit_float(dtype)) return stream.write(0, stream.bytes(), values);
  std::vector<std::byte> rounded(stream.bytes());
  conversions().narrow({DType::Float32, dtype, values, rounded.data(), count});
  stream.write(0, stream.bytes(), rounded.data());
}

}  // namespace distopt::hosts
