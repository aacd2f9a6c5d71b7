// Each tensor is padded to whole blocks, and each sender *owns* an equal run of all blocks. A chunk
// has one piece of every run, and passes through three stages:
//
//   1. A host's ranks add up the chunk. The sender adds its residual, and sends each piece,
//      quantised, to its owner.
//   2. The owner adds those to its own piece, which has not been rounded, and shares the quantised
//      sum.
//   3. All decode the same bytes, so their results have the same bits.
//
// Whatever a sender has rounded away, in the first stage or the second, is its next residual.
#include "collectives/quantised.h"

#include "transport/hierarchy.h"

namespace distopt {
namespace {

constexpr std::size_t kWideBlockBytes = kBlockValues * sizeof(float);
constexpr std::size_t kMostChunkBlocks = 1024;  // so that a chunk stays in cache

std::byte* bytes_of(float* values) { return reinterpret_cast<std::byte*>(values); }

class QuantisedAllreduce {
 public:
  QuantisedAllreduce(Transport& transport, std::span<const QuantisedTensor> tensors,
                     const Reduction& reduction)
      : hierarchy_(transport.hierarchy.get()),
        local_(hierarchy_ && hierarchy_->local->size > 1 ? hierarchy_->local.get() : nullptr),
        link_(!hierarchy_                    ? &transport
              : hierarchy_->local->rank == 0 ? hierarchy_->rail.get()
                                             : nullptr),
        senders_(hierarchy_ ? hierarchy_->hosts() : transport.size),
        factor_(senders_ * reduction.prescale * reduction.postscale / reduction.divisor),
        lag_(hierarchy_ ? (hierarchy_->steps_in_flight - 2) / 2 : 1),
        sizes_(senders_) {
    static constexpr std::byte kZeros[kWideBlockBytes]{};
    for (const QuantisedTensor& tensor : tensors) {
      values_.append(tensor.in, tensor.out, tensor.bytes);
      residuals_.append(tensor.residual, tensor.next_residual, tensor.bytes);
      for (Stream* stream : {&values_, &residuals_}) {
        stream->append(kZeros, nullptr, -tensor.bytes % kWideBlockBytes);
      }
    }
    blocks_ = values_.bytes() / kWideBlockBytes;
    run_ = divide_up(blocks_, senders_);
    const std::size_t room = hierarchy_ ? hierarchy_->piece_bytes : transport.piece_bytes;
    piece_ = std::min({room / kBlockBytes, divide_up(kMostChunkBlocks, senders_), run_});
    chunk_.resize(senders_ * piece_ * kBlockValues);
    residual_.resize(link_ ? piece_ * kBlockValues : 0);
    own_pieces_.resize(residual_.size() * (lag_ + 1));
  }

  ~QuantisedAllreduce() {
    if (local_) local_->waiter.meanwhile = nullptr;
  }

  void run() {
    const std::size_t chunks = blocks_ ? divide_up(run_, piece_) : 0;
    for (std::size_t turn = 0; turn < chunks + 2 * lag_; ++turn) {
      if (turn < chunks) send(turn);
      if (link_ && turn >= lag_ && turn - lag_ < chunks) add_and_share(turn - lag_);
      if (turn >= 2 * lag_) collect(turn - 2 * lag_);
    }
  }

 private:
  struct Piece {
    std::size_t begin, blocks;  // it begins at that byte of the streams

    std::size_t wide_bytes() const { return blocks * kWideBlockBytes; }
  };

  Piece piece_of(std::size_t chunk, int owner) const {
    const std::size_t end = std::min(blocks_, (owner + 1) * run_);
    const std::size_t first = std::min(end, owner * run_ + chunk * piece_);
    return {first * kWideBlockBytes, std::min(piece_, end - first)};
  }

  Stream values_of(std::size_t chunk) const {
    Stream stream;
    for (int owner = 0; owner < senders_; ++owner) {
      const Piece piece = piece_of(chunk, owner);
      stream.append_part(values_, piece.begin, piece.wide_bytes());
    }
    return stream;
  }

  Sizes sizes_of(std::size_t chunk) {
    for (int owner = 0; owner < senders_; ++owner) {
      sizes_[owner] = piece_of(chunk, owner).blocks * kBlockBytes;
    }
    return sizes_;
  }

  float* own_piece(std::size_t chunk) {
    return own_pieces_.data() + chunk % (lag_ + 1) * residual_.size();
  }

  // Calls work(the chunk as the sender's part, it in chunk_) while the link's messages move.
  template <class Work>
  void within_host(std::size_t chunk, Work work) {
    std::vector<Stream> parts(local_->size);
    parts[0] = values_of(chunk);
    Stream whole;
    if (link_) whole.append(bytes_of(chunk_.data()), bytes_of(chunk_.data()), parts[0].bytes());
    if (link_) local_->waiter.meanwhile = [this] { hierarchy_->rail->advance(); };
    work(parts, whole);
    local_->waiter.meanwhile = nullptr;
  }

  void send(std::size_t chunk) {
    if (local_) {
      within_host(chunk, [&](const auto& parts, const Stream& whole) {
        reduce_parts(*local_, parts, &whole, DType::Float32, {});
      });
    } else {
      const Stream own = values_of(chunk);
      own.read(0, own.bytes(), bytes_of(chunk_.data()));
    }
    if (!link_) return;
    std::byte* outbox = link_->outbox();
    float* values = chunk_.data();
    for (int owner = 0; owner < senders_; ++owner) {
      const Piece piece = piece_of(chunk, owner);
      const std::size_t count = piece.blocks * kBlockValues;
      residuals_.read(piece.begin, piece.wide_bytes(), bytes_of(residual_.data()));
      lossy_.feed_back(values, factor_, residual_.data(), count);
      if (owner == link_->rank) {
        std::copy_n(values, count, own_piece(chunk));
      } else {
        lossy_.quantise(values, piece.blocks, outbox + owner * link_->piece_bytes);
        residuals_.write(piece.begin, piece.wide_bytes(), bytes_of(values));
      }
      values += count;
    }
    const Sizes sent = sizes_of(chunk);
    link_->scatter(sent, std::vector(senders_, sent[link_->rank]));
  }

  void add_and_share(std::size_t chunk) {
    const Piece piece = piece_of(chunk, link_->rank);
    float* sums = own_piece(chunk);
    const Inbox inbox = link_->receive();
    for (int sender = 0; sender < senders_; ++sender) {
      if (sender != link_->rank) lossy_.add_quantised(inbox[sender], piece.blocks, sums);
    }
    link_->release();
    lossy_.quantise(sums, piece.blocks, link_->outbox());
    link_->share(sizes_of(chunk));
    residuals_.write(piece.begin, piece.wide_bytes(), bytes_of(sums));
  }

  void collect(std::size_t chunk) {
    if (link_) {
      const Inbox inbox = link_->receive();
      float* values = chunk_.data();
      for (int owner = 0; owner < senders_; ++owner) {
        const std::size_t blocks = piece_of(chunk, owner).blocks;
        lossy_.dequantise(inbox[owner], blocks, 1.0f / senders_, values);
        values += blocks * kBlockValues;
      }
      link_->release();
    }
    if (local_) {
      return within_host(chunk, [&](const auto& parts, const Stream& whole) {
        share_parts(*local_, parts, whole);
      });
    }
    const Stream own = values_of(chunk);
    own.write(0, own.bytes(), bytes_of(chunk_.data()));
  }

  const LossyKernels& lossy_ = *kernels().lossy;
  Hierarchy* const hierarchy_;
  Transport* const local_;  // null unless the sender speaks for several ranks
  Transport* const link_;   // between the senders, and null on other ranks
  const int senders_;
  const float factor_;
  const std::size_t lag_;  // the chunks between two stages
  Stream values_, residuals_;
  std::size_t blocks_, run_, piece_;
  std::vector<float> chunk_, residual_, own_pieces_;
  std::vector<std::size_t> sizes_;
};

}  // namespace

void quantised_allreduce(Transport& transport, std::span<const QuantisedTensor> tensors,
                         const Reduction& reduction) {
  QuantisedAllreduce(transport, tensors, reduction).run();
}

}  // namespace distopt
