// Turns an allreduce request into one of a sharded optimizer. distopt/_core.pyi describes the
// calls.
#include <nanobind/stl/vector.h>

#include "bindings/module.h"
#include "bindings/tensors.h"
#include "collectives/sharded.h"
#include "hash.h"

namespace distopt::python {
namespace {

using namespace nb::literals;

std::size_t count_of(const Tensor& tensor) { return tensor.bytes() / size_of(tensor.dtype); }

std::shared_ptr<Shards> shards_over(const Request& request, ShardStage stage) {
  const auto shards = std::make_shared<Shards>();
  shards->stage = stage;
  shards->tensors.resize(request.tensors.size());
  for (std::size_t i = 0; i < request.tensors.size(); ++i) {
    const Tensor& tensor = request.tensors[i];
    shards->tensors[i].values = {tensor.out, tensor.dtype};
    shards->tensors[i].count = count_of(tensor);
  }
  return shards;
}

void shard_reduce(nb::handle call, const std::vector<int>& owners) {
  Request& request = request_of(call);
  const auto shards = shards_over(request, ShardStage::Reduce);
  for (std::size_t i = 0; !owners.empty() && i < request.tensors.size(); ++i) {
    shards->tensors[i].owner = owners.at(request.tensors[i].position);
  }
  request.shards = shards;
}

void shard_gather(nb::handle call) {
  Request& request = request_of(call);
  request.shards = shards_over(request, ShardStage::Gather);
}

nb::tuple forms_of(const nb::list& tensors, std::size_t sampled) {
  std::vector<std::span<const std::byte>> starts;
  std::vector<std::int64_t> forms;
  for (const nb::handle source : tensors) {
    const Tensor tensor = view_of(source, false);
    forms.insert(forms.end(), {std::int64_t(tensor.dtype), std::ssize(tensor.shape),
                               std::ssize(tensor.axis_order)});
    forms.insert(forms.end(), tensor.shape.begin(), tensor.shape.end());
    forms.insert(forms.end(), tensor.axis_order.begin(), tensor.axis_order.end());
    if (starts.size() < sampled) {
      __builtin_prefetch(tensor.in);
      starts.emplace_back(tensor.in, std::min(tensor.bytes(), kCacheLine));
    }
  }
  Hash hash;
  for (const auto start : starts) hash.add(kernels().checksum(start.data(), start.size()));
  return nb::make_tuple(nb::bytes(forms.data(), forms.size() * sizeof forms[0]), hash.value());
}

Floats floats_of(const Tensor& tensor) {
  if (tensor.dtype < DType::Float16 || tensor.dtype > DType::Float64) {
    throw NeedsCopy("an update needs 16-, 32- or 64-bit floats");
  }
  return {tensor.out, tensor.dtype};
}

Floats laid_out_like(const Tensor& gradient, nb::handle source) {
  if (source.is_none()) return {};
  const Tensor tensor = view_of(source, true);
  if (tensor.shape != gradient.shape || tensor.axis_order != gradient.axis_order) {
    throw NeedsCopy("a gradient differs from its parameter in shape or layout");
  }
  return floats_of(tensor);
}

// A row is (settings, parameter, copy, average, *state).
void read_row(ShardedTensor& sharded, const Tensor& gradient, nb::handle source, Part own) {
  const auto row = nb::cast<nb::tuple>(source);
  constexpr std::size_t kFirstState = 4;
  std::size_t fewest_states = 2;
  if (nb::isinstance<AdamSettings>(row[0])) {
    sharded.settings = nb::cast<const AdamSettings&>(row[0]);
  } else {
    const auto& settings = sharded.settings.emplace<SgdSettings>(nb::cast<SgdSettings>(row[0]));
    fewest_states = settings.momentum != 0;
  }
  if (row.size() < kFirstState + fewest_states || row.size() > kFirstState + 3 ||
      row[1].is_none()) {
    throw std::invalid_argument("a row lacks its parameter or state");
  }
  UpdateRange& whole = sharded.whole;
  whole.count = sharded.count;
  whole.gradient = floats_of(gradient);
  whole.parameter = laid_out_like(gradient, row[1]);
  whole.copy = laid_out_like(gradient, row[2]);
  whole.average = laid_out_like(gradient, row[3]);
  for (std::size_t i = kFirstState; i < row.size(); ++i) {
    const Tensor state = view_of(row[i], true);
    if (state.dtype != whole.parameter.dtype || count_of(state) != own.count) {
      throw std::invalid_argument(
          "the optimizer's state for parameter " + std::to_string(gradient.position) +
          " is not this rank's part of it; change sharded state only through load_state_dict()");
    }
    whole.state[i - kFirstState] = state.out;
  }
}

void shard_update(nb::handle call, const nb::list& rows, int rank, int size, bool reduces) {
  Request& request = request_of(call);
  const auto shards =
      shards_over(request, reduces ? ShardStage::ReduceAndUpdate : ShardStage::Update);
  if (rows.size() != request.tensors.size()) throw std::invalid_argument("one row per gradient");
  for (std::size_t i = 0; i < rows.size(); ++i) {
    ShardedTensor& tensor = shards->tensors[i];
    read_row(tensor, request.tensors[i], rows[i], tensor.part_of(rank, size));
  }
  request.shards = shards;
}

}  // namespace

void bind_shards(nb::module_& module) {
  module.def("forms_of", forms_of, "tensors"_a, "sampled"_a);
  module.def("shard_reduce", shard_reduce, "request"_a, "owners"_a);
  module.def("shard_gather", shard_gather, "request"_a);
  module.def("shard_update", shard_update, "request"_a, "rows"_a, "rank"_a, "size"_a, "reduces"_a);
}

}  // namespace distopt::python
