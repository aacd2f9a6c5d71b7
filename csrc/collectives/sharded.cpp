#include "collectives/sharded.h"

#include <map>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "collectives/collectives.h"
#include "transport/hierarchy.h"

namespace distopt {
namespace {

constexpr std::size_t kCacheBytes = 16 << 20;  // more parameters than this do not stay in it
constexpr std::size_t kRoundBytes = 16 << 20;  // of a rank's part, between hosts

using Tensors = std::vector<const ShardedTensor*>;

// One rank's parts of several tensors, as one sequence of elements.
class Parts {
 public:
  Parts(const Tensors& tensors, int rank, int size) {
    runs_.reserve(tensors.size());
    for (const ShardedTensor* tensor : tensors) {
      const Part part = tensor->part_of(rank, size);
      if (part.count) runs_.push_back({tensor, part.first, count_, count_ + part.count});
      count_ += part.count;
    }
  }

  std::size_t count() const { return count_; }
  std::size_t count_at(std::size_t begin, std::size_t limit) const {
    return begin < count_ ? std::min(limit, count_ - begin) : 0;
  }

  // Calls visit(tensor, its elements, their offset in its part, their offset from `begin`).
  template <class Visit>
  void for_each(std::size_t begin, std::size_t limit, Visit visit) const {
    const std::size_t count = count_at(begin, limit);
    auto run = std::ranges::upper_bound(runs_, begin, {}, &Run::end);
    for (std::size_t done = 0; done < count; ++run) {
      const std::size_t skipped = begin + done - run->begin;
      const std::size_t taken = std::min(count - done, run->end - begin - done);
      visit(*run->tensor, Part{run->first + skipped, taken}, skipped, done);
      done += taken;
    }
  }

 private:
  struct Run {
    const ShardedTensor* tensor;
    std::size_t first, begin, end;
  };

  std::vector<Run> runs_;
  std::size_t count_ = 0;
};

void apply(const UpdateRange& range, const ShardedTensor& tensor) {
  if (const auto* adam = std::get_if<AdamSettings>(&tensor.settings)) {
    kernels().adam(range, *adam);
  } else {
    kernels().sgd(range, std::get<SgdSettings>(tensor.settings));
  }
}

// Saves reading the lines that it overwrites, and evicting others for them.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __x86_64__
  done = std::min(bytes, -std::uintptr_t(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

// A two-phase allreduce in which the reply is not the reduced gradient, but the parameter that it
// has updated. A piece of each stays in cache from its reduction until it is sent.
class PipelinedUpdate {
 public:
  // The tensors are alike in the dtypes of their gradients and parameters.
  PipelinedUpdate(Transport& transport, const Tensors& tensors)
      : transport_(transport),
        gradient_dtype_(tensors[0]->values.dtype),
        all_float32_(gradient_dtype_ == DType::Float32 &&
                     tensors[0]->whole.parameter.dtype == DType::Float32),
        gradient_bytes_(size_of(gradient_dtype_)),
        parameter_bytes_(size_of(tensors[0]->whole.parameter.dtype)),
        step_(transport.piece_bytes / std::max(gradient_bytes_, parameter_bytes_)),
        sizes_(transport.size),
        own_sizes_(transport.size),
        sources_(transport.size) {
    for (int owner = 0; owner < transport.size; ++owner) {
      longest_ = std::max(longest_, parts_.emplace_back(tensors, owner, transport.size).count());
    }
  }

  void reduce_and_update(const Reduction& reduction) {
    if (transport_.hierarchy) return update_by_host(&reduction);
    std::vector<std::byte> reduced(step_ * gradient_bytes_);
    const std::size_t chunks = (longest_ + step_ - 1) / step_;
    for (std::size_t turn = 0; turn < chunks + 2; ++turn) {
      if (turn < chunks) scatter(turn * step_);
      if (turn >= 1 && turn <= chunks) {
        const Inbox inbox = transport_.receive();
        reduce_and_update((turn - 1) * step_, inbox, reduction, reduced.data(),
                          transport_.reply_box());
        transport_.reply(sizes_at((turn - 1) * step_, parameter_bytes_));
      }
      if (turn >= 2) {
        collect((turn - 2) * step_, transport_.receive());
        transport_.release();
      }
    }
  }

  void update() {
    if (transport_.hierarchy) return update_by_host(nullptr);
    pipeline(
        transport_, longest_, step_,
        [&](std::size_t at) {
          update(at, nullptr, transport_.outbox());
          transport_.share(sizes_at(at, parameter_bytes_));
        },
        [&](std::size_t at, Inbox inbox) { collect(at, inbox); });
  }

 private:
  // The collectives between hosts send a host's bytes once, where direct steps would for each rank.
  // Their messages are also small enough for MPI to send them without asking the receiver first.
  void update_by_host(const Reduction* reduction) {
    step_ = std::min(longest_, kRoundBytes / gradient_bytes_);
    const std::size_t room = reduction ? step_ * gradient_bytes_ : 0;
    const auto reduced = std::make_unique_for_overwrite<std::byte[]>(room);
    for (std::size_t at = 0; at < longest_; at += step_) {
      std::vector<Stream> gradients(transport_.size), parameters(transport_.size);
      for (int owner = 0; owner < transport_.size; ++owner) {
        parts_[owner].for_each(at, step_, [&](auto& tensor, Part part, auto, std::size_t offset) {
          std::byte* values = tensor.whole.parameter.data + part.first * parameter_bytes_;
          parameters[owner].append(values, values, part.count * parameter_bytes_);
          if (!reduction) return;
          gradients[owner].append(tensor.values.data + part.first * gradient_bytes_,
                                  &reduced[offset * gradient_bytes_], part.count * gradient_bytes_);
        });
      }
      if (reduction) reducescatter(transport_, gradients, gradient_dtype_, *reduction);
      update(at, reduction ? reduced.get() : nullptr, nullptr);
      allgather(transport_, parameters);
      collect(at, {});
    }
  }

  Sizes sizes_at(std::size_t at, std::size_t element_bytes) {
    for (int owner = 0; owner < transport_.size; ++owner) {
      sizes_[owner] = parts_[owner].count_at(at, step_) * element_bytes;
    }
    return sizes_;
  }

  void scatter(std::size_t at) {
    std::byte* outbox = transport_.outbox();
    for (int owner = 0; owner < transport_.size; ++owner) {
      if (owner == transport_.rank) continue;
      std::byte* piece = outbox + owner * transport_.piece_bytes;
      parts_[owner].for_each(at, step_, [&](auto& tensor, Part part, auto, std::size_t offset) {
        copy_bytes(piece + offset * gradient_bytes_,
                   tensor.values.data + part.first * gradient_bytes_, part.count * gradient_bytes_);
      });
    }
    std::ranges::fill(own_sizes_, sizes_at(at, gradient_bytes_)[transport_.rank]);
    transport_.scatter(sizes_, own_sizes_);
  }

  void reduce_and_update(std::size_t at, Inbox inbox, const Reduction& reduction,
                         std::byte* reduced, std::byte* message) {
    const int rank = transport_.rank, size = transport_.size;
    const auto find_sources = [&](const ShardedTensor& tensor, Part part, std::size_t offset) {
      for (int peer = 0; peer < size; ++peer) {
        sources_[peer] = peer == rank ? tensor.values.data + part.first * gradient_bytes_
                                      : inbox[peer] + offset * gradient_bytes_;
      }
    };
    const bool adds = reduction.op == ReduceOp::Average || reduction.op == ReduceOp::Sum;
    if (all_float32_ && adds && reduction.prescale == 1) {
      return for_each_range(at, [&](auto& tensor, Part part, UpdateRange range,
                                    std::size_t offset) {
        find_sources(tensor, part, offset);
        range.terms = {sources_.data(), size, float(reduction.divisor), float(reduction.postscale)};
        range.echo = message + offset * parameter_bytes_;
        apply(range, tensor);
      });
    }
    // The message may lie over a source, so all are read before it is written.
    parts_[rank].for_each(at, step_, [&](auto& tensor, Part part, auto, std::size_t offset) {
      find_sources(tensor, part, offset);
      kernels().reduce({reduction, gradient_dtype_, sources_.data(), size, part.count,
                        reduced + offset * gradient_bytes_, nullptr});
    });
    update(at, reduced, message);
  }

  // Without `reduced`, the gradients' own memory holds the reduced values.
  void update(std::size_t at, std::byte* reduced, std::byte* message) {
    for_each_range(at, [&](auto& tensor, Part part, UpdateRange range, std::size_t offset) {
      if (reduced) range.gradient.data = reduced + offset * gradient_bytes_;
      apply(range, tensor);
      if (!message) return;
      copy_bytes(message + offset * parameter_bytes_, range.parameter.data,
                 part.count * parameter_bytes_);
    });
  }

  // Calls visit(tensor, its elements, their range with its state, their offset from `at`).
  template <class Visit>
  void for_each_range(std::size_t at, Visit visit) const {
    parts_[transport_.rank].for_each(
        at, step_, [&](auto& tensor, Part part, std::size_t in_state, std::size_t offset) {
          UpdateRange range = without_state(tensor).slice(part.first, part.count);
          for (int i = 0; i < 3; ++i) {
            if (std::byte* state = tensor.whole.state[i]) {
              range.state[i] = state + in_state * parameter_bytes_;
            }
          }
          visit(tensor, part, range, offset);
        });
  }

  // Without an inbox, the others' parameters are in place already.
  void collect(std::size_t at, Inbox inbox) {
    for (int owner = 0; owner < transport_.size; ++owner) {
      if (owner == transport_.rank) continue;
      parts_[owner].for_each(at, step_, [&](auto& tensor, Part part, auto, std::size_t offset) {
        UpdateRange range = without_state(tensor).slice(part.first, part.count);
        const bool is_read_soon =
            range.copy.data || longest_ * transport_.size * parameter_bytes_ <= kCacheBytes;
        if (!inbox.empty()) {
          (is_read_soon ? copy_bytes : copy_past_cache)(range.parameter.data,
                                                        inbox[owner] + offset * parameter_bytes_,
                                                        part.count * parameter_bytes_);
        }
        range.gradient.data = range.average.data = nullptr;
        if (range.copy.data) apply(range, tensor);
      });
    }
  }

  static UpdateRange without_state(const ShardedTensor& tensor) {
    UpdateRange range = tensor.whole;
    std::ranges::fill(range.state, nullptr);
    return range;
  }

  Transport& transport_;
  DType gradient_dtype_;
  bool all_float32_;
  std::size_t gradient_bytes_, parameter_bytes_, step_;
  std::size_t longest_ = 0;
  std::vector<Parts> parts_;
  std::vector<std::size_t> sizes_, own_sizes_;
  std::vector<const std::byte*> sources_;
};

std::vector<Stream> streams_by_owner(const Tensors& tensors, int size) {
  std::vector<Stream> streams(size);
  for (const ShardedTensor* tensor : tensors) {
    const std::size_t element = size_of(tensor->values.dtype);
    for (int owner = 0; owner < size; ++owner) {
      const Part part = tensor->part_of(owner, size);
      std::byte* data = tensor->values.data + part.first * element;
      streams[owner].append(data, data, part.count * element);
    }
  }
  return streams;
}

}  // namespace

Part ShardedTensor::part_of(int rank, int size) const {
  if (owner != kEveryRank) return {0, rank == owner ? count : 0};
  const std::size_t first = count * rank / size;
  return {first, count * (rank + 1) / size - first};
}

void run_sharded(Transport& transport, const Shards& shards, const Reduction& reduction) {
  std::map<std::pair<DType, DType>, Tensors> alike;
  for (const ShardedTensor& tensor : shards.tensors) {
    alike[{tensor.values.dtype, tensor.whole.parameter.dtype}].push_back(&tensor);
  }
  for (const auto& [dtypes, tensors] : alike) {
    switch (shards.stage) {
      case ShardStage::Reduce:
        reducescatter(transport, streams_by_owner(tensors, transport.size), dtypes.first,
                      reduction);
        break;
      case ShardStage::Gather:
        allgather(transport, streams_by_owner(tensors, transport.size));
        break;
      case ShardStage::Update:
        PipelinedUpdate(transport, tensors).update();
        break;
      case ShardStage::ReduceAndUpdate:
        PipelinedUpdate(transport, tensors).reduce_and_update(reduction);
        break;
    }
  }
}

}  // namespace distopt
