// Here every element is reduced from all ranks' original values at once, in rank order. So the
// result has the same bits on every rank, in shared memory as over messages, and 16-bit types are
// rounded only once. hosts.cpp has the way between hosts.
#include "collectives/collectives.h"
#include "collectives/hosts.h"

namespace distopt {
namespace {

constexpr std::size_t kOnePhaseBytes = 32 << 10;  // over all ranks
constexpr std::size_t kRoundedBytes = 4 << 10;    // at a time, so that they stay in cache

class Reducer {
 public:
  Reducer(const Transport& transport, DType dtype, const Reduction& reduction)
      : rank_(transport.rank),
        sources_(transport.size),
        dtype_(dtype),
        element_(size_of(dtype)),
        reduction_(reduction) {}

  // Reduces a part of `stream` with the same part from the others, which starts at `offset` in
  // their messages. This rank's values come straight from its tensors. The result goes there if
  // `keeps`, and to `copy` unless that is null.
  void reduce(const Stream& stream, std::size_t begin, std::size_t bytes, Inbox inbox,
              std::size_t offset, std::byte* copy, bool keeps = true) {
    if (!stream.rounds()) {
      return stream.for_each(
          begin, bytes, [&](const std::byte* in, std::byte* out, std::size_t at, std::size_t n) {
            std::byte* second = copy ? copy + at : nullptr;
            combine(in, inbox, offset + at, n, keeps ? out : second, keeps ? second : nullptr);
          });
    }
    alignas(kCacheLine) std::byte own[kRoundedBytes];
    for (std::size_t at = 0; at < bytes; at += sizeof own) {
      const std::size_t n = std::min(sizeof own, bytes - at);
      std::byte* result = copy ? copy + at : own;
      stream.read(begin + at, n, own);
      combine(own, inbox, offset + at, n, result, nullptr);
      if (keeps) stream.write(begin + at, n, result);
    }
  }

 private:
  void combine(const std::byte* own, Inbox inbox, std::size_t offset, std::size_t bytes,
               std::byte* out, std::byte* copy) {
    const int size = static_cast<int>(sources_.size());
    for (int peer = 0; peer < size; ++peer) {
      sources_[peer] = peer == rank_ ? own : inbox[peer] + offset;
    }
    kernels().reduce({reduction_, dtype_, sources_.data(), size, bytes / element_, out, copy});
  }

  int rank_;
  std::vector<const std::byte*> sources_;
  DType dtype_;
  std::size_t element_;
  Reduction reduction_;
};

// The stream is cut into chunks, and each chunk into one piece per rank. A chunk passes through
// three stages: ranks scatter its pieces, each reduces its own piece and replies with it, and all
// collect the results. Three chunks are under way at a time, one in each stage. A rank sends and
// receives 2 (N - 1) / N of the stream, which is the least possible.
class TwoPhaseAllreduce {
 public:
  TwoPhaseAllreduce(Transport& transport, const Stream& stream, Reducer reducer)
      : transport_(transport),
        stream_(stream),
        reducer_(std::move(reducer)),
        sizes_(transport.size),
        own_sizes_(transport.size) {
    // Chunks of equal size, so that the last is no sliver.
    chunks_ = divide_up(stream.bytes(), transport.outbox_bytes());
    piece_ = divide_up(stream.bytes(), chunks_ * transport.size * kCacheLine) * kCacheLine;
  }

  void run() {
    for (std::size_t turn = 0; turn < chunks_ + 2; ++turn) {
      if (turn < chunks_) scatter(turn);
      if (turn >= 1 && turn <= chunks_) reduce_and_reply(turn - 1);
      if (turn >= 2) collect(turn - 2);
    }
  }

 private:
  std::size_t begin_of(std::size_t chunk, int owner) const {
    return (chunk * transport_.size + owner) * piece_;
  }

  void measure(std::size_t chunk) {
    for (int owner = 0; owner < transport_.size; ++owner) {
      sizes_[owner] = stream_.bytes_at(begin_of(chunk, owner), piece_);
    }
  }

  void scatter(std::size_t chunk) {
    measure(chunk);
    std::byte* outbox = transport_.outbox();
    for (int owner = 0; owner < transport_.size; ++owner) {
      if (owner == transport_.rank) continue;
      stream_.read(begin_of(chunk, owner), sizes_[owner], outbox + owner * transport_.piece_bytes);
    }
    std::ranges::fill(own_sizes_, sizes_[transport_.rank]);
    transport_.scatter(sizes_, own_sizes_);
  }

  void reduce_and_reply(std::size_t chunk) {
    measure(chunk);
    const int rank = transport_.rank;
    const Inbox inbox = transport_.receive();
    reducer_.reduce(stream_, begin_of(chunk, rank), sizes_[rank], inbox, 0, transport_.reply_box());
    transport_.reply(sizes_);
  }

  void collect(std::size_t chunk) {
    measure(chunk);
    const Inbox inbox = transport_.receive();
    for (int owner = 0; owner < transport_.size; ++owner) {
      if (owner == transport_.rank) continue;
      stream_.write(begin_of(chunk, owner), sizes_[owner], inbox[owner]);
    }
    transport_.release();
  }

  Transport& transport_;
  const Stream& stream_;
  Reducer reducer_;
  std::vector<std::size_t> sizes_, own_sizes_;
  std::size_t chunks_, piece_;
};

}  // namespace

bool suits_one_phase(const Transport& transport, std::size_t bytes) {
  return bytes * transport.size <= kOnePhaseBytes;
}

void reduce_inbox(Transport& transport, Inbox inbox, std::size_t offset, const Stream& stream,
                  DType dtype, const Reduction& reduction) {
  Reducer(transport, dtype, reduction).reduce(stream, 0, stream.bytes(), inbox, offset, nullptr);
}

void allreduce(Transport& transport, const Stream& stream, DType dtype,
               const Reduction& reduction) {
  if (stream.bytes() == 0) return;
  if (transport.size == 1) {
    const bool scales = reduction.prescale != 1 || reduction.postscale != reduction.divisor;
    return scales || stream.rounds() ? reduce_inbox(transport, {}, 0, stream, dtype, reduction)
                                     : stream.copy_through();
  }
  if (Hierarchy* hierarchy = transport.hierarchy.get()) {
    if (hosts::fits_packet(*hierarchy, stream, dtype, reduction)) {
      hosts::reduce_packets(*hierarchy, 0, {}, stream, dtype, reduction);
      return hosts::read_packet(*hierarchy, stream, dtype, reduction);
    }
    if (hosts::reduces_by_host(dtype, reduction)) {
      return hosts::allreduce(*hierarchy, stream, dtype, reduction);
    }
  }
  if (!suits_one_phase(transport, stream.bytes())) {
    return TwoPhaseAllreduce(transport, stream, Reducer(transport, dtype, reduction)).run();
  }
  stream.read(0, stream.bytes(), transport.outbox());
  transport.share(std::vector<std::size_t>(transport.size, stream.bytes()));
  reduce_inbox(transport, transport.receive(), 0, stream, dtype, reduction);
  transport.release();
}

void reducescatter(Transport& transport, std::span<const Stream> streams, DType dtype,
                   const Reduction& reduction) {
  if (transport.hierarchy && hosts::reduces_by_host(dtype, reduction)) {
    return hosts::reducescatter(*transport.hierarchy, streams, dtype, reduction);
  }
  reduce_parts(transport, streams, nullptr, dtype, reduction);
}

void reduce_parts(Transport& transport, std::span<const Stream> streams, const Stream* target,
                  DType dtype, const Reduction& reduction) {
  const std::size_t step = transport.piece_bytes;
  const Stream& own = streams[transport.rank];
  Reducer reducer(transport, dtype, reduction);
  std::vector<std::size_t> sizes(transport.size), own_sizes(transport.size);
  pipeline(
      transport, longest_of(streams), step,
      [&](std::size_t at) {
        std::byte* outbox = transport.outbox();
        for (int owner = 0; owner < transport.size; ++owner) {
          sizes[owner] = streams[owner].bytes_at(at, step);
          if (owner != transport.rank) streams[owner].read(at, sizes[owner], outbox + owner * step);
        }
        std::ranges::fill(own_sizes, sizes[transport.rank]);
        transport.scatter(sizes, own_sizes);
      },
      [&](std::size_t at, Inbox inbox) {
        const std::size_t bytes = own.bytes_at(at, step);
        if (!target) return reducer.reduce(own, at, bytes, inbox, 0, nullptr);
        target->for_each(at, bytes, [&](auto, std::byte* out, std::size_t offset, std::size_t n) {
          reducer.reduce(own, at + offset, n, inbox, offset, out, false);
        });
      });
}

}  // namespace distopt
