// For two vectors, adasum(a, b) = (1 - a.b / 2 a.a) a + (1 - a.b / 2 b.b) b. More are combined as a
// tree: ranks (0, 1), (2, 3), ..., then those results in pairs, and so on. A result that has no
// partner moves up as it is, just as if its partner were zero.
//
// Every node of the tree is a weighted sum of the ranks' tensors, so only the weights are kept:
//
// 1. Each tensor is cut into one slice per rank, and rank r gets everyone's slice r. It keeps them
//    in the output tensor, rank p's in the place of slice p.
// 2. For each level of the tree, ranks take the dot products over their slices, sum them with a
//    small allreduce, and all update the weights alike.
// 3. Each rank computes its slice of the result, and all gather the slices.
//
// A rank thus sends as much as in a plain allreduce, no partial result is rounded to the tensor's
// dtype, and the extra memory is a few numbers per tensor and rank.
//
// Where each host's ranks are a subtree, that is combined first and rounded, and only one rank of
// each host takes part in the rest.
#include "collectives/adasum.h"

#include <bit>
#include <cmath>

#include "transport/hierarchy.h"

namespace distopt {
namespace {

template <class T>
void allreduce_doubles(Transport& transport, std::vector<T>& values, ReduceOp op) {
  auto* data = reinterpret_cast<std::byte*>(values.data());
  Stream stream;
  stream.append(data, data, values.size() * sizeof(T));
  allreduce(transport, stream, DType::Float64, {.op = op});
}

// A zero vector has no direction, and so leaves its partner as it is.
double coefficient(double with_partner, double with_itself) {
  return with_itself == 0 ? 1 : 1 - with_partner / (2 * with_itself);
}

// Memory that divides into one slice per rank.
struct Part {
  std::size_t tensor;
  const std::byte* in;
  std::byte* out;
  std::size_t slice_bytes;
};

class Adasum {
 public:
  Adasum(Transport& transport, std::span<const AdasumTensor> tensors)
      : transport_(transport),
        rank_(transport.rank),
        size_(transport.size),
        tensors_(tensors),
        remainders_(tensors.size() * size_ * sizeof(double)),
        units_(tensors.size()),
        weights_(tensors.size() * size_) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const AdasumTensor& tensor = tensors[i];
      const std::size_t left = remainder_bytes(i), even = tensor.bytes - left;
      if (even) parts_.push_back({i, tensor.in, tensor.out, even / size_});
      if (left) {
        std::memcpy(remainder(i), tensor.in + even, left);
        parts_.push_back({i, remainder(i), remainder(i), size_of(tensor.dtype)});
      }
    }
  }

  void run(double factor) {
    if (parts_.empty()) return;
    choose_units();
    exchange_slices();
    for (int width = 1; width < size_; width *= 2) combine_pairs(width);
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      weights_[i] = weights_[i] * units_[i / size_] * factor;
    }
    for (const Part& part : parts_) {
      kernels().blend(blend_of(part), size_, part.out + rank_ * part.slice_bytes);
    }
    gather_slices();
  }

 private:
  // The last elements, too few for a slice each, are padded with zeros in a place of their own.
  std::byte* remainder(std::size_t tensor) {
    return remainders_.data() + tensor * size_ * sizeof(double);
  }
  std::size_t remainder_bytes(std::size_t tensor) const {
    return tensors_[tensor].bytes % (size_ * size_of(tensors_[tensor].dtype));
  }

  Blend blend_of(const Part& part) const {
    const DType dtype = tensors_[part.tensor].dtype;
    return {.data = part.out,
            .stride = part.slice_bytes,
            .own = rank_,
            .own_data = part.in + rank_ * part.slice_bytes,
            .weights = &weights_[part.tensor * size_],
            .dtype = dtype,
            .count = part.slice_bytes / size_of(dtype)};
  }

  // The square of a float64 may not fit in one, so such a tensor is measured in a power of two near
  // its greatest magnitude on any rank.
  void choose_units() {
    if (std::ranges::count(tensors_, DType::Float64, &AdasumTensor::dtype)) {
      for (std::size_t i = 0; i < tensors_.size(); ++i) {
        const auto& [in, out, bytes, dtype] = tensors_[i];
        if (dtype != DType::Float64) continue;
        units_[i] = kernels().norm({in, dtype, bytes / sizeof(double), INFINITY});
      }
      allreduce_doubles(transport_, units_, ReduceOp::Max);
    }
    for (double& unit : units_) {
      const bool has_size = unit > 0 && std::isfinite(unit);
      unit = has_size ? std::ldexp(1.0, std::clamp(std::ilogb(unit), -900, 900)) : 1;
    }
    for (std::size_t i = 0; i < weights_.size(); ++i) weights_[i] = 1 / units_[i / size_];
  }

  // Safe in place, because what arrives from a peer replaces bytes that were already sent to it.
  void exchange_slices() {
    if (size_ == 1) return;
    std::vector<Stream> streams = slices();
    streams[rank_] = {};
    alltoall(transport_, streams, streams, longest_of(streams));
  }

  // One level of the tree, whose nodes each cover `width` ranks.
  void combine_pairs(int width) {
    const std::size_t pairs = (size_ + width - 1) / (2 * width);
    const auto for_each_pair = [&](std::size_t tensor, auto visit) {
      for (int first = 0, pair = 0; first + width < size_; first += 2 * width, ++pair) {
        visit(products_[tensor * pairs + pair], first, first + width,
              std::min(first + 2 * width, size_));
      }
    };
    products_.assign(tensors_.size() * pairs, {});
    for (const Part& part : parts_) {
      for_each_pair(part.tensor, [&](Products& total, int first, int middle, int last) {
        const Products own = kernels().blend_products(blend_of(part), first, middle, last);
        total = {total.aa + own.aa, total.ab + own.ab, total.bb + own.bb};
      });
    }
    allreduce_doubles(transport_, products_, ReduceOp::Sum);
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      for_each_pair(tensor, [&](const Products& total, int first, int middle, int last) {
        for (int peer = first; peer < last; ++peer) {
          weights_[tensor * size_ + peer] *=
              coefficient(total.ab, peer < middle ? total.aa : total.bb);
        }
      });
    }
  }

  void gather_slices() {
    if (size_ == 1) return;
    for (Part& part : parts_) part.in = part.out;
    allgather(transport_, slices());
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (const std::size_t left = remainder_bytes(i)) {
        std::memcpy(tensors_[i].out + tensors_[i].bytes - left, remainder(i), left);
      }
    }
  }

  // By rank: its slice of every part.
  std::vector<Stream> slices() const {
    std::vector<Stream> streams(size_);
    for (const auto& [tensor, in, out, bytes] : parts_) {
      for (int peer = 0; peer < size_; ++peer) {
        streams[peer].append(in + peer * bytes, out + peer * bytes, bytes);
      }
    }
    return streams;
  }

  Transport& transport_;
  const int rank_, size_;
  std::span<const AdasumTensor> tensors_;
  std::vector<std::byte> remainders_;
  std::vector<Part> parts_;
  std::vector<double> units_;       // by tensor
  std::vector<double> weights_;     // by tensor, then by rank
  std::vector<Products> products_;  // by tensor, then by pair
};

bool has_a_subtree_on_each_host(const Hierarchy& hierarchy) {
  const unsigned width = hierarchy.most_ranks;
  for (unsigned rank = 0; rank < hierarchy.host_of.size(); ++rank) {
    if (hierarchy.host_of[rank] != int(rank / width)) return false;
  }
  return width > 1 && std::has_single_bit(width);
}

}  // namespace

// The coefficients do not change when all ranks scale alike, so both factors can come last.
void adasum(Transport& transport, std::span<const AdasumTensor> tensors,
            const Reduction& reduction) {
  const double factor = reduction.prescale * reduction.postscale;
  Hierarchy* hierarchy = transport.hierarchy.get();
  // A host's float16 could overflow where the whole result does not.
  if (!hierarchy || !has_a_subtree_on_each_host(*hierarchy) ||
      std::ranges::count(tensors, DType::Float16, &AdasumTensor::dtype)) {
    return Adasum(transport, tensors).run(factor);
  }
  Adasum(*hierarchy->local, tensors).run(1);
  std::vector<AdasumTensor> of_host(tensors.begin(), tensors.end());
  Stream results;
  for (AdasumTensor& tensor : of_host) {
    tensor.in = tensor.out;
    results.append(tensor.out, tensor.out, tensor.bytes);
  }
  if (hierarchy->local->rank == 0) Adasum(*hierarchy->rail, of_host).run(factor);
  broadcast(*hierarchy->local, results, 0);
}

}  // namespace distopt
