#include "engine/join.h"

#include <limits>
#include <map>

#include "engine/execution.h"
#include "engine/values.h"

namespace distopt {
namespace {

constexpr std::size_t kPieceBytes = 16 << 20;

struct Plan {
  Kind kind = Kind::Barrier;  // if there is nothing to do
  Reduction reduction;
  std::optional<DType> wire;
  bool weighted = false;
  bool over_active = false;
  std::size_t portions = 0;
};

// Of an allreduce, all values of one dtype, or one tensor for Adasum. Of an allgather, one row.
struct Portion {
  DType dtype;
  std::size_t bytes;
};

enum class Value { Zero, One, Least, Greatest };

Value identity_of(const Reduction& reduction) {
  if (reduction.op == ReduceOp::Product) return Value::One;
  const bool compares = reduction.op == ReduceOp::Min || reduction.op == ReduceOp::Max;
  if (!compares || reduction.prescale == 0) return Value::Zero;
  return (reduction.op == ReduceOp::Min) == (reduction.prescale > 0) ? Value::Greatest
                                                                     : Value::Least;
}

template <class T>
void write_number(std::byte* place, Value value) {
  using Range = std::numeric_limits<T>;
  const T greatest = Range::has_infinity ? Range::infinity() : Range::max();
  const T least = Range::has_infinity ? T(0 - greatest) : Range::lowest();
  const T number = value == Value::One ? T(1) : value == Value::Least ? least : greatest;
  std::memcpy(place, &number, sizeof number);
}

void write_16_bits(std::byte* place, Value value, std::uint16_t one, std::uint16_t infinity) {
  const std::uint16_t sign = value == Value::Least ? 0x8000 : 0;
  const std::uint16_t bits = value == Value::One ? one : sign | infinity;
  std::memcpy(place, &bits, sizeof bits);
}

// Leaves the imaginary part of a complex number alone.
void write_value(std::byte* place, DType dtype, Value value) {
  // clang-format off
  switch (dtype) {
    case DType::Bool:       return void(*place = std::byte{value != Value::Least});
    case DType::Int8:       return write_number<std::int8_t>(place, value);
    case DType::Int16:      return write_number<std::int16_t>(place, value);
    case DType::Int32:      return write_number<std::int32_t>(place, value);
    case DType::Int64:      return write_number<std::int64_t>(place, value);
    case DType::UInt8:      return write_number<std::uint8_t>(place, value);
    case DType::UInt16:     return write_number<std::uint16_t>(place, value);
    case DType::UInt32:     return write_number<std::uint32_t>(place, value);
    case DType::UInt64:     return write_number<std::uint64_t>(place, value);
    case DType::BFloat16:   return write_16_bits(place, value, 0x3f80, 0x7f80);
    case DType::Float16:
    case DType::Complex32:  return write_16_bits(place, value, 0x3c00, 0x7c00);
    case DType::Float32:
    case DType::Complex64:  return write_number<float>(place, value);
    case DType::Float64:
    case DType::Complex128: return write_number<double>(place, value);
    default:                return write_number<long double>(place, value);
  }
  // clang-format on
}

void fill(std::vector<std::byte>& buffer, Portion portion, Value value) {
  buffer.assign(portion.bytes, {});
  if (value == Value::Zero) return;
  write_value(buffer.data(), portion.dtype, value);
  for (std::size_t done = size_of(portion.dtype); done < portion.bytes; done *= 2) {
    std::memcpy(buffer.data() + done, buffer.data(), std::min(done, portion.bytes - done));
  }
}

Tensor flat(const std::byte* in, std::byte* out, Portion portion) {
  Tensor tensor;
  tensor.in = in;
  tensor.out = out;
  tensor.dtype = portion.dtype;
  tensor.shape = {static_cast<std::int64_t>(portion.bytes / size_of(portion.dtype))};
  return tensor;
}

const char* obstacle_to(const Request& request) {
  if (request.shards) {
    return "A sharded optimizer needs every rank in every step: give all ranks the same number of "
           "batches, or pass shard=False.";
  }
  if (request.reduction.op == ReduceOp::Product && request.reduction.prescale != 1) {
    return "Such a rank cannot stay out of a Product that has a prescale_factor: scale the tensor "
           "before the call.";
  }
  if (request.kind == Kind::Allreduce || request.kind == Kind::Barrier ||
      (request.kind == Kind::Allgather && request.over_active)) {
    return nullptr;
  }
  return "Only allreduce and barrier work until all ranks have joined: make this call before or "
         "after join().";
}

// `streams` get the data of an allreduce's portions. One that is quantised becomes exact.
std::vector<Portion> portions_of(const Request& request, std::vector<Stream>& streams) {
  std::vector<Portion> portions;
  for (const Tensor& tensor : request.sent()) {
    if (request.kind == Kind::Allgather) {
      portions.push_back({tensor.dtype, tensor.row_bytes()});
      continue;
    }
    const auto found = request.reduction.op == ReduceOp::Adasum
                           ? portions.end()
                           : std::ranges::find(portions, tensor.dtype, &Portion::dtype);
    const std::size_t index = found - portions.begin();
    if (index == portions.size()) {
      portions.push_back({tensor.dtype, 0});
      streams.emplace_back();
    }
    portions[index].bytes += tensor.bytes();
    streams[index].append(tensor.in, tensor.out, tensor.bytes());
  }
  return portions;
}

// `streams` is empty on a joined rank.
void reduce_in_pieces(Transport& transport, Request& piece, std::span<const Portion> portions,
                      std::span<const Stream> streams) {
  std::vector<std::byte> identity;
  for (std::size_t i = 0; i < portions.size(); ++i) {
    const auto [dtype, total] = portions[i];
    const std::size_t step = piece.reduction.op == ReduceOp::Adasum ? total : kPieceBytes;
    for (std::size_t at = 0; at < total; at += step) {
      const Portion portion{dtype, std::min(step, total - at)};
      piece.tensors.clear();
      if (streams.empty()) {
        fill(identity, portion, identity_of(piece.reduction));
        piece.tensors.push_back(flat(identity.data(), identity.data(), portion));
      } else {
        streams[i].for_each(at, portion.bytes,
                            [&](const std::byte* in, std::byte* out, std::size_t, std::size_t n) {
                              piece.tensors.push_back(flat(in, out, {portion.dtype, n}));
                            });
      }
      Execution(transport, piece).run();
    }
  }
}

}  // namespace

std::string run_with_joined_ranks(Transport& transport, Request* request,
                                  std::span<const Header> headers, const Summary& summary,
                                  const Group& group) {
  const char* obstacle = request ? obstacle_to(*request) : nullptr;
  Plan plan;
  std::vector<Portion> portions;
  std::vector<Stream> streams;
  if (request && !obstacle && !request->tensors.empty() && !request->tensors[0].external) {
    portions = portions_of(*request, streams);
    plan = {request->kind,     request->reduction,   request->wire,
            request->weighted, request->over_active, portions.size()};
  }
  int leader = 0;
  while (headers[leader].presence == Presence::Joined) ++leader;
  broadcast(transport, stream_over(std::span(&plan, 1)), leader);
  portions.resize(plan.portions);
  broadcast(transport, stream_over(std::span(portions)), leader);
  if (obstacle) {
    return group.title_of(*request) + " is not supported while " +
           group.list(ranks_with(Presence::Joined, headers)) +
           (summary.joined == 1 ? " is" : " are") + " in join(). No tensor was changed. " +
           obstacle;
  }

  Request piece;
  piece.kind = plan.kind;
  piece.reduction = plan.reduction;
  piece.wire = plan.wire;
  piece.weighted = plan.weighted;
  piece.over_active = plan.over_active;
  piece.sums = summary.totals.sums;
  piece.joined = summary.joined;
  if (plan.kind == Kind::Allreduce) reduce_in_pieces(transport, piece, portions, streams);
  if (plan.kind == Kind::Allgather) {
    for (const Portion& row : portions) {
      Tensor& no_rows = piece.tensors.emplace_back(flat(nullptr, nullptr, row));
      no_rows.shape.insert(no_rows.shape.begin(), 0);
    }
    Execution(transport, request ? *request : piece).run();
  }
  return "";
}

int find_last_to_join(Transport& transport, Arrival own, const Group& group) {
  struct Report {
    Arrival arrival;
    Clock::time_point now;
  };
  const Report report{own, Clock::now()};
  const std::vector<Report> reports = allgather_values(transport, std::span(&report, 1));

  // Hosts have clocks of their own, but on all of them this round has just begun.
  std::map<std::string, Clock::time_point> beginnings;
  for (int peer = 0; peer < transport.size; ++peer) {
    auto& known = beginnings.try_emplace(group.hosts[peer], reports[peer].now).first->second;
    known = std::min(known, reports[peer].now);
  }
  const auto lateness = [&](int peer) {
    const Arrival& arrival = reports[peer].arrival;
    return std::pair(arrival.round, arrival.time - beginnings[group.hosts[peer]]);
  };
  int last = 0;
  for (int peer = 1; peer < transport.size; ++peer) {
    if (lateness(peer) >= lateness(last)) last = peer;
  }
  return group.ranks[last];
}

}  // namespace distopt
