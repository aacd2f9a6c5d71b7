#include "engine/execution.h"

#include <sys/mman.h>

#include <cstdlib>
#include <numeric>

#include "collectives/adasum.h"
#include "collectives/hosts.h"
#include "collectives/quantised.h"
#include "errors.h"

namespace distopt {
namespace {

template <class Entry, class Make>
Entry& entry_for(std::vector<std::pair<DType, Entry>>& entries, DType dtype, Make make) {
  for (auto& [known, entry] : entries) {
    if (known == dtype) return entry;
  }
  return entries.emplace_back(dtype, make()).second;
}

Rows allocate_rows(std::size_t bytes, std::vector<std::int64_t> counts) {
  // Page faults cost more than the copy into fresh memory, unless the pages are huge.
  constexpr std::size_t kHugePage = 2 << 20;
  const bool large = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, large ? kHugePage : kCacheLine, std::max<std::size_t>(bytes, 1))) {
    throw Error("out of memory for a result of " + std::to_string(bytes) + " bytes");
  }
  if (large) madvise(data, bytes, MADV_HUGEPAGE);
  return {{static_cast<std::byte*>(data), std::free}, bytes, std::move(counts)};
}

// Allocates a result with counts[r] rows from rank r, and appends each rank's part to its stream.
Rows receive_rows(const Tensor& tensor, std::vector<std::int64_t> counts,
                  std::vector<Stream>& streams) {
  const std::size_t rows = std::reduce(counts.begin(), counts.end());
  Rows result = allocate_rows(rows * tensor.row_bytes(), std::move(counts));
  std::byte* out = result.data.get();
  for (std::size_t peer = 0; peer < streams.size(); ++peer) {
    const std::size_t bytes = result.counts[peer] * tensor.row_bytes();
    streams[peer].append(tensor.in, out, bytes);
    out += bytes;
  }
  return result;
}

}  // namespace

Execution::Execution(Transport& transport, Request& request)
    : transport_(transport), request_(request) {
  if (request.shards) return;  // only its owner updates an element, and as the optimizer would
  subnormals_.emplace();
  if (request.kind != Kind::Allreduce) return;
  if (request.reduction.op == ReduceOp::Adasum || request.quantised) return;
  for (const Tensor& tensor : request.tensors) {
    entry_for(allreduced_, tensor.dtype, [&] {
      return empty_stream(tensor.dtype);
    }).append(tensor.in, tensor.out, tensor.bytes());
  }
}

std::size_t Execution::offer_early(std::byte* place, std::size_t room) {
  if (allreduced_.size() != 1 || transport_.size == 1) return 0;
  const Stream& stream = allreduced_[0].second;
  sent_early_ = stream.bytes() <= room && suits_one_phase(transport_, stream.bytes());
  if (!sent_early_) return 0;
  stream.read(0, stream.bytes(), place);
  return stream.bytes();
}

std::optional<Totals> reduce_headers(Transport& transport, std::uint64_t fingerprint,
                                     const Totals& own, Execution* execution) {
  Hierarchy& hierarchy = *transport.hierarchy;
  const Stream nothing;
  const Stream* early = &nothing;
  Execution::Method method{};
  if (fingerprint && execution && execution->allreduced_.size() == 1) {
    auto& [stored, stream] = execution->allreduced_[0];
    method = execution->prepare({&stream, 1}, stored);
    if (hosts::fits_packet(hierarchy, stream, method.dtype, method.reduction)) early = &stream;
  }
  const auto total =
      hosts::reduce_packets(hierarchy, fingerprint, own, *early, method.dtype, method.reduction);
  if (!total || !fingerprint) return std::nullopt;
  if (early->bytes()) execution->is_in_packet_ = true;
  return total;
}

void Execution::finish(Inbox headers, std::size_t offset) {
  if (sent_early_) {
    auto& [stored, stream] = allreduced_[0];
    const Method method = prepare({&stream, 1}, stored);
    reduce_inbox(transport_, headers, offset, stream, method.dtype, method.reduction);
    return transport_.release();
  }
  transport_.release();
  run();
}

void Execution::run() {
  switch (request_.kind) {
    case Kind::Allreduce:
      return run_allreduce();
    case Kind::Broadcast:
      return run_broadcast();
    case Kind::Allgather:
      return run_allgather();
    case Kind::Reducescatter:
      return run_reducescatter();
    case Kind::Alltoall:
      return run_alltoall();
    case Kind::Barrier:
      return;  // the header was one
  }
}

Stream Execution::empty_stream(DType dtype) const {
  if (!request_.wire || (dtype != DType::Float32 && dtype != DType::Float64)) return {};
  return Stream({.stored = dtype, .wire = *request_.wire, .before = request_.reduction.prescale});
}

// The wire holds a plain sum or mean. The other factors, such as that of a loss scale or a total
// weight, are applied in the wide type, where they can neither overflow nor underflow.
Execution::Method Execution::prepare(std::span<Stream> streams, DType dtype) const {
  const Reduction whole = reduction();
  if (!streams[0].rounds()) return {dtype, whole};
  const double ranks = whole.op == ReduceOp::Average ? std::max(averaged_ranks(), 1) : 1;
  for (Stream& stream : streams) stream.scale_results(ranks / whole.divisor * whole.postscale);
  return {*request_.wire, {.op = whole.op, .divisor = ranks}};
}

int Execution::averaged_ranks() const {
  return transport_.size - (request_.over_active ? request_.joined : 0);
}

Reduction Execution::reduction() const {
  Reduction reduction = request_.reduction;
  if (reduction.op == ReduceOp::Average) {
    const double total = request_.weighted ? request_.sums[0] : averaged_ranks();
    reduction.divisor = total > 0 ? total : 1;
  }
  return reduction;
}

void Execution::run_allreduce() {
  if (request_.shards) {
    const bool has_no_items = request_.weighted && request_.sums[0] == 0;
    return has_no_items ? void() : run_sharded(transport_, *request_.shards, reduction());
  }
  if (request_.reduction.op == ReduceOp::Adasum) return run_adasum();
  if (request_.quantised) return run_quantised();
  for (auto& [stored, stream] : allreduced_) {
    const auto [dtype, how] = prepare({&stream, 1}, stored);
    is_in_packet_ ? hosts::read_packet(*transport_.hierarchy, stream, dtype, how)
                  : allreduce(transport_, stream, dtype, how);
  }
}

void Execution::run_adasum() {
  std::vector<AdasumTensor> tensors;
  for (const Tensor& tensor : request_.tensors) {
    tensors.push_back({tensor.in, tensor.out, tensor.bytes(), tensor.dtype});
  }
  adasum(transport_, tensors, reduction());
}

void Execution::run_quantised() {
  std::vector<QuantisedTensor> tensors;
  for (const Tensor& tensor : request_.sent()) {
    const Tensor& residual = request_.tensors[request_.sent().size() + tensors.size()];
    tensors.push_back({tensor.in, tensor.out, residual.in, residual.out, tensor.bytes()});
  }
  quantised_allreduce(transport_, tensors, reduction());
}

void Execution::run_broadcast() {
  Stream stream;
  for (const Tensor& tensor : request_.tensors)
    stream.append(tensor.in, tensor.out, tensor.bytes());
  broadcast(transport_, stream, request_.root);
}

void Execution::run_allgather() {
  const std::vector<Tensor>& tensors = request_.tensors;
  std::vector<std::int64_t> own_rows;
  for (const Tensor& tensor : tensors) own_rows.push_back(tensor.rows());
  const auto all_rows = allgather_values<std::int64_t>(transport_, own_rows);

  std::vector<Stream> streams(transport_.size);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    std::vector<std::int64_t> counts;
    for (int peer = 0; peer < transport_.size; ++peer) {
      counts.push_back(all_rows[peer * tensors.size() + i]);
    }
    request_.results.push_back(receive_rows(tensors[i], std::move(counts), streams));
  }
  allgather(transport_, streams);
}

void Execution::run_reducescatter() {
  const std::size_t size = transport_.size;
  std::vector<std::pair<DType, std::vector<Stream>>> by_dtype;
  for (const Tensor& tensor : request_.tensors) {
    std::vector<std::int64_t> counts;
    for (std::size_t owner = 0; owner < size; ++owner) {
      counts.push_back(tensor.rows() / size + (owner < tensor.rows() % size));
    }
    const Rows& result = request_.results.emplace_back(
        allocate_rows(counts[transport_.rank] * tensor.row_bytes(), counts));

    std::vector<Stream>& streams = entry_for(
        by_dtype, tensor.dtype, [&] { return std::vector(size, empty_stream(tensor.dtype)); });
    const std::byte* in = tensor.in;
    for (std::size_t owner = 0; owner < size; ++owner) {
      const std::size_t bytes = counts[owner] * tensor.row_bytes();
      streams[owner].append(in, result.data.get(), bytes);
      in += bytes;
    }
  }
  for (auto& [stored, streams] : by_dtype) {
    const Method method = prepare(streams, stored);
    reducescatter(transport_, streams, method.dtype, method.reduction);
  }
}

void Execution::run_alltoall() {
  const Tensor& tensor = request_.tensors[0];
  const std::vector<std::int64_t>& splits = request_.splits;
  const int size = transport_.size;

  // Each rank learns what it will get, and everyone's largest split, which sets the step count.
  struct Notice {
    std::int64_t rows, most_rows;
  };
  std::vector<Notice> told(size), heard(size);
  std::vector<Stream> telling(size), hearing(size);
  const std::int64_t own_most = std::ranges::max(splits);
  for (int peer = 0; peer < size; ++peer) {
    told[peer] = {splits[peer], own_most};
    telling[peer].append(reinterpret_cast<std::byte*>(&told[peer]), nullptr, sizeof(Notice));
    hearing[peer].append(nullptr, reinterpret_cast<std::byte*>(&heard[peer]), sizeof(Notice));
  }
  alltoall(transport_, telling, hearing, sizeof(Notice));

  std::vector<std::int64_t> counts;
  std::vector<Stream> sent(size), received(size);
  std::int64_t most_rows = 0;
  const std::byte* in = tensor.in;
  for (int peer = 0; peer < size; ++peer) {
    counts.push_back(heard[peer].rows);
    most_rows = std::max(most_rows, heard[peer].most_rows);
    sent[peer].append(in, nullptr, splits[peer] * tensor.row_bytes());
    in += sent[peer].bytes();
  }
  request_.results.push_back(receive_rows(tensor, std::move(counts), received));
  alltoall(transport_, sent, received, most_rows * tensor.row_bytes());
}

}  // namespace distopt
