#include "kernels/tensor_lists.h"

#include <algorithm>
#include <cmath>

#include "kernels/kernels.h"
#include "kernels/threads.h"

namespace distopt {
namespace {

// A thread takes at least this many elements at a time, so small lists stay on one thread.
constexpr std::size_t kFewestElements = 16 * kNormBlock;
// Long runs keep the prefetchers busy; several for each thread even out their speeds.
constexpr std::size_t kSharesPerThread = 8;

struct Piece {
  std::size_t tensor, first, count;
};

// Calls `work(piece)` for pieces that cover the tensors and start at multiples of kNormBlock.
template <class Tensor, class Work>
void for_each_piece(std::span<const Tensor> tensors, int threads, Work work) {
  std::size_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.count;
  const std::size_t shares = kSharesPerThread * static_cast<std::size_t>(std::max(threads, 1));
  const std::size_t share = std::max(kFewestElements, total / shares / kNormBlock * kNormBlock);

  std::vector<Piece> pieces;
  std::vector<std::size_t> share_starts;
  std::size_t filled = share;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    for (std::size_t first = 0; first < tensors[t].count; first += share) {
      if (filled >= share) {
        share_starts.push_back(pieces.size());
        filled = 0;
      }
      pieces.push_back({t, first, std::min(share, tensors[t].count - first)});
      filled += pieces.back().count;
    }
  }
  share_starts.push_back(pieces.size());
  for_each_in_parallel(share_starts.size() - 1, threads, [&](std::size_t s) {
    for (std::size_t i = share_starts[s]; i < share_starts[s + 1]; ++i) work(pieces[i]);
  });
}

}  // namespace

std::vector<double> norm_all(std::span<const NormArgs> tensors, int threads) {
  const auto norm = kernels().norm;
  std::vector<std::size_t> starts{0};
  for (const NormArgs& tensor : tensors) {
    starts.push_back(starts.back() + (tensor.count + kNormBlock - 1) / kNormBlock);
  }
  std::vector<double> blocks(starts.back());
  for_each_piece(tensors, threads, [&](Piece piece) {
    const NormArgs& tensor = tensors[piece.tensor];
    for (std::size_t at = piece.first; at < piece.first + piece.count; at += kNormBlock) {
      blocks[starts[piece.tensor] + at / kNormBlock] =
          norm({tensor.data + at * size_of(tensor.dtype), tensor.dtype,
                std::min(kNormBlock, tensor.count - at), tensor.power});
    }
  });

  std::vector<double> results;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    double total = tensors[t].total;
    for (std::size_t i = starts[t]; i < starts[t + 1] && !std::isnan(total); ++i) {
      total = std::isinf(tensors[t].power) ? std::max(blocks[i], total) : total + blocks[i];
    }
    results.push_back(total);
  }
  return results;
}

void update_all(std::span<const UpdateRange> tensors, std::span<const AdamSettings> settings,
                int threads) {
  for_each_piece(tensors, threads, [&](Piece piece) {
    kernels().adam(tensors[piece.tensor].slice(piece.first, piece.count), settings[piece.tensor]);
  });
}

}  // namespace distopt
