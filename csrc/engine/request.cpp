#include "engine/request.h"

#include <cmath>
#include <stdexcept>

#include "errors.h"
#include "hash.h"

namespace distopt {
namespace {

std::uint64_t signature_of(const Request& request) {
  Hash hash;
  hash.add(request.key);
  hash.add_text(request.context);
  hash.add(static_cast<int>(request.reduction.op));
  hash.add_real(request.reduction.prescale);
  hash.add_real(request.reduction.postscale);
  hash.add(request.weighted | request.over_active << 1 | request.quantised << 2);
  hash.add(request.wire ? static_cast<int>(*request.wire) : kDTypeCount);
  hash.add(request.root);
  for (const Tensor& tensor : request.tensors) {
    const std::size_t first = request.has_own_rows() && !tensor.shape.empty() ? 1 : 0;
    hash.add(tensor.position);
    hash.add(static_cast<int>(tensor.dtype) << 1 | tensor.external);
    hash.add(tensor.shape.size() - first);
    for (std::size_t axis = first; axis < tensor.shape.size(); ++axis) hash.add(tensor.shape[axis]);
    hash.add(tensor.axis_order.size());
    for (const int axis : tensor.axis_order) hash.add(axis);
  }
  return hash.value();
}

void check_reduction(const Request& request) {
  const Reduction& reduction = request.reduction;
  for (const auto& [name, factor] : {std::pair{"prescale_factor", reduction.prescale},
                                     std::pair{"postscale_factor", reduction.postscale}}) {
    if (!std::isfinite(factor)) {
      throw std::invalid_argument(std::string(name) + " must be finite, not " +
                                  std::to_string(factor));
    }
  }
  for (const Tensor& tensor : request.tensors) {
    check_reducible(tensor.dtype, reduction.op,
                    reduction.prescale != 1 || reduction.postscale != 1);
  }
}

void check_quantised(const Request& request) {
  const std::size_t count = request.sent().size();
  const ReduceOp op = request.reduction.op;
  bool fits = request.kind == Kind::Allreduce && request.tensors.size() == 2 * count &&
              (op == ReduceOp::Sum || op == ReduceOp::Average);
  for (std::size_t i = 0; fits && i < 2 * count; ++i) {
    const Tensor& tensor = request.tensors[i];
    fits = tensor.dtype == DType::Float32 && tensor.bytes() == request.tensors[i % count].bytes();
  }
  if (!fits) throw std::invalid_argument("int8 adds up float32 tensors, each with its residual");
}

void check_splits(const Request& request, int size) {
  const std::size_t rows = request.tensors.at(0).rows();
  if (request.splits.size() != static_cast<std::size_t>(size)) {
    throw std::invalid_argument("splits needs one entry for each of the " + std::to_string(size) +
                                " ranks, but has " + std::to_string(request.splits.size()));
  }
  std::size_t total = 0;
  for (const std::int64_t split : request.splits) {
    if (split < 0 || static_cast<std::size_t>(split) > rows) {
      throw std::invalid_argument("each of splits must lie between 0 and the tensor's " +
                                  std::to_string(rows) + " rows, but one is " +
                                  std::to_string(split));
    }
    total += split;
  }
  if (total != rows) {
    throw std::invalid_argument("splits must add up to the tensor's " + std::to_string(rows) +
                                " rows, but add up to " + std::to_string(total));
  }
}

}  // namespace

std::size_t Tensor::row_bytes() const {
  std::size_t bytes = external ? 0 : size_of(dtype);
  for (std::size_t axis = 1; axis < shape.size(); ++axis) bytes *= shape[axis];
  return bytes;
}

void Request::prepare(int size) {
  if (kind == Kind::Reducescatter && reduction.op == ReduceOp::Adasum) {
    throw Error("op=Adasum is not defined for reducescatter; use allreduce.");
  }
  if (reduces()) check_reduction(*this);
  if (quantised) check_quantised(*this);
  if (root < 0 || root >= size) {
    throw std::invalid_argument("root_rank must be from 0 to " + std::to_string(size - 1) +
                                ", not " + std::to_string(root));
  }
  if (kind == Kind::Reducescatter || kind == Kind::Alltoall) {
    for (const Tensor& tensor : tensors) {
      if (tensor.shape.empty()) {
        throw std::invalid_argument(std::string(name_of(kind)) +
                                    " splits the first dimension, which a 0-d tensor lacks; "
                                    "reshape the tensor to at least one dimension");
      }
    }
  }
  if (kind == Kind::Alltoall) check_splits(*this, size);

  Hash hash;
  hash.add(static_cast<int>(kind));
  hash.add_text(name);
  key = hash.value();
  signature = signature_of(*this);
}

const char* name_of(Kind kind) {
  constexpr const char* names[] = {"allreduce",     "broadcast", "allgather",
                                   "reducescatter", "alltoall",  "barrier"};
  return names[static_cast<int>(kind)];
}

}  // namespace distopt
