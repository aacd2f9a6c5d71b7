#include "engine/timeline.h"

#include <cctype>
#include <cstdio>
#include <utility>

#include "collectives/collectives.h"
#include "engine/values.h"
#include "errors.h"

namespace distopt {
namespace {

constexpr std::size_t kBatchBytes = 64 << 10;
constexpr std::size_t kMostBatches = 256;
constexpr std::size_t kLongestName = 1000;

std::string_view shortened(std::string_view name) {
  if (name.size() <= kLongestName) return name;
  std::size_t length = kLongestName;
  while (length && (name[length] & 0xc0) == 0x80) --length;  // inside a letter
  return name.substr(0, length);
}

// Whole microseconds would hide a small collective, and rounding would make spans overlap.
std::string microseconds(std::int64_t nanoseconds) {
  const std::string fraction = std::to_string(1000 + nanoseconds % 1000);
  return std::to_string(nanoseconds / 1000) + '.' + fraction.substr(1);
}

// Also of a tensor that another library moves.
std::uint64_t bytes_anywhere(const Tensor& tensor) {
  std::uint64_t bytes = size_of(tensor.dtype);
  for (const std::int64_t length : tensor.shape) bytes *= length;
  return bytes;
}

// The groups of torch.distributed have negative numbers, which a trace's threads cannot have.
std::int64_t row_of(std::int64_t process_set) {
  return process_set < 0 ? (1 << 30) - 1 - process_set : process_set;
}

std::string label_of(int process_set) {
  if (process_set < 0) return "some ranks";
  return process_set ? "process set " + std::to_string(process_set) : "all ranks";
}

std::string in_capitals(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::toupper(letter));
  return text;
}

}  // namespace

// A batch is the number of events that found no room, and then events, each followed by its name.
struct Timeline::Event {
  std::int64_t submitted, waiting, agreed, done, blocked;
  std::uint64_t bytes;
  std::int32_t process_set;
  std::uint16_t name_bytes;
  Kind kind;
  bool joins, is_external;
  Outcome outcome;
};

Timeline::Timeline()
    : origin_(Clock::now()),
      wall_origin_(
          std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count()) {}

std::int64_t Timeline::wall_time(Clock::time_point time) const {
  return wall_origin_ + std::chrono::nanoseconds(time - origin_).count();
}

void Timeline::start(const std::string& path, bool mark_cycles, std::vector<std::string> hosts) {
  // The world before shutdown() and init() may not have closed yet, and may have had this path.
  static std::mutex starting;
  static auto& latest = *new std::weak_ptr<Output>;
  const std::lock_guard one_at_a_time(starting);
  if (const auto earlier = std::exchange(latest, output_).lock(); earlier && earlier != output_) {
    const std::lock_guard lock(earlier->mutex);
    earlier->file.reset();
  }
  const std::lock_guard lock(output_->mutex);
  output_->file = std::make_unique<TraceFile>(
      path, R"({"name":"clock","ph":"M","pid":0,"args":{"start_time_since_epoch_in_micros":)" +
                std::to_string(wall_origin_ / 1000) + "}}");
  output_->hosts = std::move(hosts);
  output_->marks_cycles = mark_cycles;
  output_->rows.clear();
  turn(true);
}

void Timeline::record(const Request& request, int process_set, Outcome outcome,
                      const Phases& phases) {
  const std::string_view name = shortened(request.name);
  Event event{};
  event.submitted = wall_time(request.submitted);
  event.waiting = wall_time(phases.waiting);
  event.agreed = wall_time(phases.agreed);
  event.done = wall_time(phases.done);
  event.blocked = std::chrono::nanoseconds(phases.blocked).count();
  for (const Tensor& tensor : request.sent()) event.bytes += bytes_anywhere(tensor);
  event.process_set = process_set;
  event.name_bytes = static_cast<std::uint16_t>(name.size());
  event.kind = request.kind;
  event.joins = request.joins;
  event.is_external = !request.tensors.empty() && request.tensors[0].external;
  event.outcome = outcome;

  const std::lock_guard lock(mutex_);
  if (batches_.empty() || batches_.back().size() + sizeof event + name.size() > kBatchBytes) {
    if (batches_.size() == kMostBatches) return void(++dropped_);
    batches_.emplace_back();
  }
  batches_.back().append(reinterpret_cast<const char*>(&event), sizeof event).append(name);
  has_events_ = true;
}

std::string Timeline::take_batch() {
  const std::lock_guard lock(mutex_);
  if (batches_.empty()) return "";
  std::string batch(reinterpret_cast<const char*>(&dropped_), sizeof dropped_);
  batch += batches_.front();
  dropped_ = 0;
  batches_.pop_front();
  has_events_ = !batches_.empty();
  return batch;
}

void Timeline::hand_over(Transport& transport, const Group& group) {
  struct Notice {
    std::uint64_t bytes, more;
  };
  for (bool more = true; more;) {
    std::string own = take_batch();
    const Notice notice{own.size(), has_events()};
    const std::vector<Notice> notices = allgather_values(transport, std::span(&notice, 1));
    more = std::ranges::any_of(notices, &Notice::more);

    std::vector<std::string> batches(transport.size);
    std::vector<Stream> sent(transport.size), received(transport.size);
    sent[0] = stream_over(std::span(own));
    for (int peer = 0; transport.rank == 0 && peer < transport.size; ++peer) {
      batches[peer].resize(notices[peer].bytes);
      received[peer] = stream_over(std::span(batches[peer]));
    }
    alltoall(transport, sent, received, std::ranges::max(notices, {}, &Notice::bytes).bytes);
    for (int peer = 0; peer < transport.size; ++peer) write(group.ranks[peer], batches[peer]);
  }
}

void Timeline::flush() {
  while (has_events()) write(0, take_batch());
}

void Timeline::write(int rank, std::string_view batch) {
  if (batch.empty()) return;
  const std::lock_guard lock(output_->mutex);
  if (!output_->file) return;
  const auto take = [&](auto& value) {
    std::memcpy(&value, batch.data(), sizeof value);
    batch.remove_prefix(sizeof value);
  };
  std::uint64_t dropped;
  take(dropped);
  std::string text;
  if (dropped) {
    text = ",\n{\"name\":\"dropped\",\"ph\":\"M\",\"pid\":" + std::to_string(rank) +
           ",\"args\":{\"collectives\":" + std::to_string(dropped) + "}}";
  }
  for (Event event; !batch.empty(); batch.remove_prefix(event.name_bytes)) {
    take(event);
    text += format(*output_, rank, event, batch.substr(0, event.name_bytes));
  }
  try {
    output_->file->append(std::move(text));
  } catch (const Error& error) {
    // Training matters more than its timeline.
    std::fprintf(stderr, "distopt: %s The timeline ends here.\n", error.what());
    output_->file.reset();
    turn(false);
  }
}

std::string Timeline::format(Output& output, int rank, const Event& event,
                             std::string_view name) const {
  std::string text;
  const std::string row =
      ",\"pid\":" + std::to_string(rank) + ",\"tid\":" + std::to_string(row_of(event.process_set));
  const auto add = [&](const std::string& title, const std::string& fields) {
    text += ",\n{\"name\":\"" + title + '"' + row + ',' + fields + '}';
  };
  const auto add_label = [&](const char* what, const std::string& label) {
    add(what, R"("ph":"M","args":{"name":)" + json_text(label) + '}');
  };
  if (output.rows.emplace(rank, -1).second) {
    add_label("process_name", "rank " + std::to_string(rank) + " on " + output.hosts[rank]);
    add("process_sort_index", R"("ph":"M","args":{"sort_index":)" + std::to_string(rank) + '}');
  }
  if (output.rows.emplace(rank, event.process_set).second) {
    add_label("thread_name", label_of(event.process_set));
  }

  constexpr const char* outcomes[] = {"done", "declined", "failed", "stood in", "unfinished"};
  const std::string kind = event.joins ? "join" : name_of(event.kind);
  const std::string details =
      "\"args\":{\"tensor\":" + json_text(name.empty() ? kind : (kind + '.').append(name)) +
      ",\"bytes\":" + std::to_string(event.bytes) +
      ",\"queued_us\":" + microseconds(event.waiting - event.submitted) +
      ",\"blocked_us\":" + microseconds(event.blocked) +
      (event.is_external ? ",\"external\":true" : "") + ",\"outcome\":\"" +
      outcomes[static_cast<int>(event.outcome)] + "\"}";
  // Viewers drop what lies before time zero, as an event from a host with a slow clock may.
  const auto since_origin = [&](std::int64_t time) {
    return std::max<std::int64_t>(time - wall_origin_, 0);
  };
  const auto add_span = [&](const std::string& title, const char* category, std::int64_t begin,
                            std::int64_t end) {
    add(title, R"("ph":"X","cat":")" + std::string(category) +
                   "\",\"ts\":" + microseconds(since_origin(begin)) + ",\"dur\":" +
                   microseconds(since_origin(end) - since_origin(begin)) + ',' + details);
  };
  add_span("NEGOTIATE_" + in_capitals(kind), "wait", event.waiting, event.agreed);
  if (event.done > event.agreed) add_span(in_capitals(kind), "transfer", event.agreed, event.done);
  if (output.marks_cycles && rank == 0) {
    add("CYCLE_START", R"("ph":"i","s":"g","ts":)" + microseconds(since_origin(event.agreed)));
  }
  return text;
}

}  // namespace distopt
