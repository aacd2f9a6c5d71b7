// Each host answers for one stream. The streams are cut into *chunks*, and a chunk has one *piece*
// for each rail and host. A rail's pieces are its *block*. An allreduce takes a chunk through three
// stages:
//
//   1. A host's ranks reduce each block to the rank in its rail, which sends each piece to its
//   host.
//   2. That host reduces what it gets, and shares the result within the rail.
//   3. The rank in each rail shares the block within its host.
//
// So a host sends and receives 2 (H - 1) / H of the data, however many ranks it has. Each stage
// runs several chunks behind the one before, which keeps the network busy while ranks compute or
// sleep. The other collectives are made of the same stages.
#include "collectives/hosts.h"

#include <cmath>
#include <functional>

#include "kernels/conversions.h"

namespace distopt::hosts {
namespace {

constexpr std::size_t kSmallestPiece = 16 << 10;  // below which fewer rails are used
constexpr std::size_t kLargestTreeBroadcast = 32 << 10;
constexpr std::size_t kWidenedBytes = 4 << 20;  // of float16 at a time
constexpr int kNoHost = -1;

// A reduction in two parts.
struct Halves {
  Reduction within, between;
  bool can_overflow = false;  // in a host's sum, where the whole result would not

  Halves(const Hierarchy& hierarchy, DType dtype, const Reduction& whole)
      : within{whole.op, whole.prescale}, between{whole.op, 1, whole.postscale, whole.divisor} {
    if (dtype != DType::Float16) return;
    // A host's result has float16's narrow range, so the factors wait for the second part, which
    // computes in float32. The sign cannot, since it swaps least and greatest.
    within.prescale = std::copysign(1.0, whole.prescale);
    between.prescale = std::abs(whole.prescale);
    if (whole.op != ReduceOp::Average && whole.op != ReduceOp::Sum) return;
    // A host's sum must not overflow on its way to a mean that fits. A power of two costs no bits.
    const double factor = std::abs(whole.prescale * whole.postscale);
    while (within.divisor < hierarchy.most_ranks && between.divisor > factor) {
      within.divisor *= 2;
      between.divisor /= 2;
    }
    // To divide any further would cost the result its smallest values.
    can_overflow = within.divisor < hierarchy.most_ranks;
  }
};

// Calls reduce(copies) for float32 copies of float16 streams, a part at a time, and writes back the
// results of streams[own].
template <class Reduce>
void reduce_in_float32(std::span<const Stream> streams, int own, Reduce reduce) {
  const std::size_t longest = longest_of(streams);
  const std::size_t part =
      std::min(longest, divide_up(kWidenedBytes, streams.size() * kCacheLine) * kCacheLine);
  std::vector<std::byte> narrow(part), wide(2 * part * streams.size());
  for (std::size_t at = 0; at < longest; at += part) {
    std::vector<Stream> copies(streams.size());
    for (std::size_t i = 0; i < streams.size(); ++i) {
      const std::size_t bytes = streams[i].bytes_at(at, part);
      std::byte* copy = &wide[2 * part * i];
      streams[i].read(at, bytes, narrow.data());
      conversions().widen({DType::Float32, DType::Float16, narrow.data(), copy, bytes / 2});
      copies[i].append(copy, copy, 2 * bytes);
    }
    reduce(copies);
    const std::size_t bytes = streams[own].bytes_at(at, part);
    conversions().narrow(
        {DType::Float32, DType::Float16, &wide[2 * part * own], narrow.data(), bytes / 2});
    streams[own].write(at, bytes, narrow.data());
  }
}

class Pipeline {
 public:
  using Stage = std::function<void(std::size_t chunk)>;

  Pipeline(Hierarchy& hierarchy, std::vector<Stream> by_host)
      : host_(hierarchy.host),
        steps_(hierarchy.steps_in_flight),
        local_(*hierarchy.local),
        by_host_(std::move(by_host)),
        sizes_(by_host_.size()) {
    const std::size_t longest = longest_of(by_host_);
    rails_ = std::clamp<std::size_t>(longest / kSmallestPiece, 1, hierarchy.rails);
    rail_ = local_.rank < rails_ ? hierarchy.rail.get() : nullptr;
    chunks_ = divide_up(longest, rails_ * hierarchy.piece_bytes);
    piece_ = chunks_ ? divide_up(longest, chunks_ * rails_ * kCacheLine) * kCacheLine : 0;
  }

  ~Pipeline() {
    local_.waiter.meanwhile = nullptr;
    local_.waiter.nap = {};
  }

  // All stages but the last post a step in the rail, and all but the first release one.
  void run(std::initializer_list<Stage> stages) {
    const std::size_t lag = (steps_ - 2) / (stages.size() - 1);
    const Clock::time_point start = Clock::now();
    for (std::size_t turn = 0; turn < chunks_ + lag * (stages.size() - 1); ++turn) {
      // Short beside the time that the steps in flight will last, and beside the whole transfer.
      const Clock::duration elapsed = Clock::now() - start;
      local_.waiter.nap = std::min(elapsed / 32, elapsed / Clock::rep(turn + 1) * steps_ / 16);
      std::size_t behind = 0;
      for (const Stage& stage : stages) {
        if (turn >= behind && turn - behind < chunks_) stage(turn - behind);
        behind += lag;
      }
    }
  }

  void reduce_and_scatter(std::size_t chunk, DType dtype, const Reduction& reduction) {
    Stream outbox;
    for (int host = 0; rail_ && host < rail_->size; ++host) {
      outbox.append(nullptr, rail_->outbox() + host * rail_->piece_bytes, bytes_of(chunk, host));
    }
    locally([&] { reduce_parts(local_, blocks(chunk), &outbox, dtype, reduction); });
    if (!rail_) return;
    rail_->scatter(sizes(chunk), std::vector(sizes_.size(), bytes_of(chunk, host_)));
  }

  void reduce_and_share(std::size_t chunk, DType dtype, const Reduction& reduction) {
    if (!rail_) return;
    reduce_to_outbox(chunk, dtype, reduction);
    rail_->share(sizes(chunk));
  }

  void reduce_and_keep(std::size_t chunk, DType dtype, const Reduction& reduction) {
    Stream reduced;
    if (rail_) {
      reduce_to_outbox(chunk, dtype, reduction);
      reduced.append(rail_->outbox(), nullptr, bytes_of(chunk, host_));
    }
    const auto is_own = [this](int host) { return host == host_; };
    spread(blocks(chunk, is_own), reduced);
  }

  void share_own(std::size_t chunk) {
    if (!rail_) return;
    by_host_[host_].read(begin_of(chunk, local_.rank), bytes_of(chunk, host_), rail_->outbox());
    rail_->share(sizes(chunk));
  }

  // `root` is a rank's number on the host `source`.
  void scatter_from(std::size_t chunk, int source, int root) {
    std::vector<std::size_t> none(sizes_.size());
    if (host_ != source) {
      std::vector<std::size_t> received = none;
      received[source] = bytes_of(chunk, host_);
      return rail_ ? rail_->scatter(none, received) : void();
    }
    Stream whole;
    for (const Stream& stream : by_host_) {
      whole.append_part(stream, begin_of(chunk, 0), rails_ * piece_);
    }
    locally([&] { distopt::broadcast(local_, whole, root); });
    if (!rail_) return;
    for (int host = 0; host < rail_->size; ++host) {
      Stream piece;
      piece.append_part(by_host_[host], begin_of(chunk, local_.rank), piece_);
      piece.results().read(0, piece.bytes(), rail_->outbox() + host * rail_->piece_bytes);
    }
    rail_->scatter(sizes(chunk), none);
  }

  // Gives the piece that came from `source` to all other hosts.
  void pass_on(std::size_t chunk, int source) {
    if (!rail_) return;
    std::vector<std::size_t> sent(sizes_.size(), bytes_of(chunk, host_));
    std::memcpy(rail_->outbox(), rail_->receive()[source], sent[host_]);
    rail_->release();
    sent[source] = 0;
    rail_->multicast(sent, host_ == source ? sent : sizes(chunk));
  }

  // Writes the pieces of the rail's oldest step, but for that of `skipped`, on all local ranks.
  void collect(std::size_t chunk, int skipped = kNoHost) {
    const auto is_wanted = [skipped](int host) { return host != skipped; };
    Stream block;
    if (rail_) {
      const Inbox inbox = rail_->receive();
      for (int host = 0; host < rail_->size; ++host) {
        if (is_wanted(host)) block.append(inbox[host], nullptr, bytes_of(chunk, host));
      }
    }
    spread(blocks(chunk, is_wanted), block);
    if (rail_) rail_->release();
  }

  void discard() {
    if (!rail_) return;
    rail_->receive();
    rail_->release();
  }

 private:
  std::size_t begin_of(std::size_t chunk, int rail) const {
    return (chunk * rails_ + rail) * piece_;
  }

  // Of a piece in this rank's rail.
  std::size_t bytes_of(std::size_t chunk, int host) const {
    return by_host_[host].bytes_at(begin_of(chunk, local_.rank), piece_);
  }

  Sizes sizes(std::size_t chunk) {
    for (std::size_t host = 0; host < sizes_.size(); ++host) sizes_[host] = bytes_of(chunk, host);
    return sizes_;
  }

  // By local rank.
  std::vector<Stream> blocks(std::size_t chunk,
                             const std::function<bool(int)>& is_wanted = {}) const {
    std::vector<Stream> blocks(local_.size);
    for (int rail = 0; rail < rails_; ++rail) {
      for (std::size_t host = 0; host < by_host_.size(); ++host) {
        if (is_wanted && !is_wanted(host)) continue;
        blocks[rail].append_part(by_host_[host], begin_of(chunk, rail), piece_);
      }
    }
    return blocks;
  }

  void reduce_to_outbox(std::size_t chunk, DType dtype, const Reduction& reduction) {
    const Inbox inbox = rail_->receive();
    kernels().reduce({reduction, dtype, inbox.data(), rail_->size,
                      bytes_of(chunk, host_) / size_of(dtype), rail_->outbox(), nullptr});
    rail_->release();
  }

  // Writes every rail's block on all local ranks. This rank's lies in `source`.
  void spread(const std::vector<Stream>& blocks, const Stream& source) {
    if (local_.size > 1) return locally([&] { share_parts(local_, blocks, source); });
    source.for_each(0, source.bytes(), [&](const std::byte* in, auto, auto at, auto bytes) {
      blocks[0].write(at, bytes, in);
    });
  }

  // The rail's messages must move while this rank waits for those of its own host.
  void locally(const std::function<void()>& work) {
    if (rail_) local_.waiter.meanwhile = [this] { rail_->advance(); };
    work();
    local_.waiter.meanwhile = nullptr;
  }

  int host_, steps_;
  Transport& local_;
  MessageTransport* rail_;  // null on ranks whose rail, if any, is not needed
  std::vector<Stream> by_host_;
  std::vector<std::size_t> sizes_;
  int rails_;
  std::size_t chunks_, piece_;
};

// Equal shares of `stream` for all hosts but `skipped`.
std::vector<Stream> divide(const Hierarchy& hierarchy, const Stream& stream, int skipped) {
  const std::size_t takers = hierarchy.hosts() - (skipped != kNoHost);
  const std::size_t share = divide_up(stream.bytes(), takers * kCacheLine) * kCacheLine;
  std::vector<Stream> by_host(hierarchy.hosts());
  for (int host = 0, taken = 0; host < hierarchy.hosts(); ++host) {
    if (host != skipped) by_host[host].append_part(stream, share * taken++, share);
  }
  return by_host;
}

// For each host, stream_of(rank) of its ranks, one after another.
template <class StreamOf>
std::vector<Stream> join(const Hierarchy& hierarchy, StreamOf stream_of) {
  std::vector<Stream> by_host(hierarchy.hosts());
  for (std::size_t rank = 0; rank < hierarchy.host_of.size(); ++rank) {
    const Stream stream = stream_of(rank);
    by_host[hierarchy.host_of[rank]].append_part(stream, 0, stream.bytes());
  }
  return by_host;
}

}  // namespace

bool reduces_by_host(DType dtype, const Reduction& reduction) {
  if (dtype < DType::Float16) {
    return reduction.op != ReduceOp::Average && reduction.prescale == 1 && reduction.postscale == 1;
  }
  return dtype != DType::Complex32 &&
         !(is_16_bit_float(dtype) && reduction.op == ReduceOp::Product);
}

void allreduce(Hierarchy& hierarchy, const Stream& stream, DType dtype,
               const Reduction& reduction) {
  const Halves halves(hierarchy, dtype, reduction);
  if (halves.can_overflow) {
    return reduce_in_float32({&stream, 1}, 0, [&](const auto& copies) {
      allreduce(hierarchy, copies[0], DType::Float32, reduction);
    });
  }
  Pipeline pipeline(hierarchy, divide(hierarchy, stream, kNoHost));
  pipeline.run({[&](auto chunk) { pipeline.reduce_and_scatter(chunk, dtype, halves.within); },
                [&](auto chunk) { pipeline.reduce_and_share(chunk, dtype, halves.between); },
                [&](auto chunk) { pipeline.collect(chunk); }});
}

void reducescatter(Hierarchy& hierarchy, std::span<const Stream> streams, DType dtype,
                   const Reduction& reduction) {
  const Halves halves(hierarchy, dtype, reduction);
  const int own = hierarchy.members[hierarchy.host][hierarchy.local->rank];
  if (halves.can_overflow) {
    return reduce_in_float32(streams, own, [&](const auto& copies) {
      reducescatter(hierarchy, copies, DType::Float32, reduction);
    });
  }
  Pipeline pipeline(hierarchy, join(hierarchy, [&](int rank) {
                      return rank == own ? streams[rank] : streams[rank].without_results();
                    }));
  pipeline.run({[&](auto chunk) { pipeline.reduce_and_scatter(chunk, dtype, halves.within); },
                [&](auto chunk) { pipeline.reduce_and_keep(chunk, dtype, halves.between); }});
}

// A small stream goes down a binomial tree of the leaders. Of a large one, the root's host sends
// each other host a share, which that passes on to the rest, so that no link carries it twice.
void broadcast(Hierarchy& hierarchy, const Stream& stream, int root) {
  const int source = hierarchy.host_of[root];
  const std::vector<int>& neighbours = hierarchy.members[source];
  const int local_root = std::ranges::find(neighbours, root) - neighbours.begin();
  const bool is_source = hierarchy.host == source;
  if (stream.bytes() <= kLargestTreeBroadcast) {
    if (is_source) distopt::broadcast(*hierarchy.local, stream, local_root);
    if (hierarchy.local->rank == 0) distopt::broadcast(*hierarchy.rail, stream.results(), source);
    if (!is_source) distopt::broadcast(*hierarchy.local, stream.results(), 0);
    return;
  }
  Pipeline pipeline(hierarchy, divide(hierarchy, stream, source));
  pipeline.run({[&](auto chunk) { pipeline.scatter_from(chunk, source, local_root); },
                [&](auto chunk) { pipeline.pass_on(chunk, source); },
                [&](auto chunk) { is_source ? pipeline.discard() : pipeline.collect(chunk); }});
}

void allgather(Hierarchy& hierarchy, std::span<const Stream> streams) {
  std::vector<Stream> neighbours;
  for (const int rank : hierarchy.members[hierarchy.host]) neighbours.push_back(streams[rank]);
  distopt::allgather(*hierarchy.local, neighbours);
  Pipeline pipeline(hierarchy, join(hierarchy, [&](int rank) { return streams[rank].results(); }));
  pipeline.run({[&](auto chunk) { pipeline.share_own(chunk); },
                [&](auto chunk) { pipeline.collect(chunk, hierarchy.host); }});
}

}  // namespace distopt::hosts
