#include "engine/wording.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <map>
#include <numeric>
#include <sstream>

namespace distopt {
namespace {

constexpr std::size_t kLongestText = 200;

std::string escaped(const std::string& text) {
  std::string result;
  for (const unsigned char letter : text) {
    const bool continues_a_letter = (letter & 0xc0) == 0x80;
    if (result.size() >= kLongestText && !continues_a_letter) return result + "...";
    if (letter < 0x20 || letter == 0x7f) {
      char code[8];
      std::snprintf(code, sizeof code, "\\x%02x", letter);
      result += code;
    } else {
      result += static_cast<char>(letter);
    }
  }
  return result;
}

std::string in_quotes(const std::string& text) {
  return std::string(1, '\'').append(escaped(text)).append(1, '\'');
}

std::string shortest(double number) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number).ptr};
}

template <class Numbers>
std::string tuple_of(const Numbers& numbers, bool any_first = false) {
  std::string text = any_first ? "any" : "";
  for (std::size_t i = any_first; i < numbers.size(); ++i) {
    text += (i ? ", " : "") + std::to_string(numbers[i]);
  }
  return "(" + text + (numbers.size() == 1 ? ",)" : ")");
}

std::string label_of(const Request& request, const Tensor& tensor) {
  if (tensor.position < request.labels.size()) {
    return in_quotes(request.labels[tensor.position]);
  }
  return request.tensors.size() == 1 ? "the tensor" : "tensor " + std::to_string(tensor.position);
}

// Groups of ranks that have the same value, by their lowest rank.
template <class Phrase>
std::string join_groups(const std::vector<int>& ranks, const std::vector<std::string>& values,
                        Phrase phrase) {
  std::map<std::string, std::vector<int>> groups;
  for (const int rank : ranks) groups[values[rank]].push_back(rank);
  std::string text;
  for (const int rank : ranks) {
    const std::vector<int>& group = groups[values[rank]];
    if (group[0] == rank) text += (text.empty() ? "" : "; ") + phrase(values[rank], group);
  }
  return text;
}

}  // namespace

std::string title_of(const Request& request) {
  const std::string kind = request.joins ? "join" : name_of(request.kind);
  return request.name.empty() ? kind : kind + ' ' + in_quotes(request.name);
}

Group::Group(std::vector<std::string> hosts) : hosts(std::move(hosts)), ranks(this->hosts.size()) {
  std::iota(ranks.begin(), ranks.end(), 0);
}

std::string Group::where() const {
  if (process_set < 0) {
    std::vector<int> positions(ranks.size());
    std::iota(positions.begin(), positions.end(), 0);
    return " among " + list(positions);
  }
  return process_set ? " in process set " + std::to_string(process_set) : "";
}

std::string Group::title_of(const Request& request) const {
  return distopt::title_of(request) + where();
}

std::string Group::list(const std::vector<int>& positions) const {
  std::vector<int> listed;
  for (const int position : positions) listed.push_back(ranks[position]);
  std::string text = listed.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < listed.size(); first = ++last) {
    while (last + 1 < listed.size() && listed[last + 1] == listed[last] + 1) ++last;
    text += (first ? ", " : "") + std::to_string(listed[first]);
    if (last > first) text += (last > first + 1 ? "-" : ", ") + std::to_string(listed[last]);
  }
  return text;
}

std::string Group::list_with_hosts(const std::vector<int>& positions) const {
  return join_groups(positions, hosts, [&](const std::string& host, const std::vector<int>& group) {
    return list(group) + " on " + escaped(host);
  });
}

std::string Group::list_by_value(const std::vector<std::string>& values) const {
  std::vector<int> positions;
  for (std::size_t position = 0; position < values.size(); ++position) {
    if (!values[position].empty()) positions.push_back(static_cast<int>(position));
  }
  return join_groups(positions, values,
                     [&](const std::string& value, const std::vector<int>& group) {
                       return value + " on " + list(group);
                     });
}

std::string describe(const Request& request, const Group& group) {
  std::string text;
  const auto add = [&](const std::string& aspect, const std::string& value) {
    text += aspect + '\t' + value + '\n';
  };
  add("what it is for", request.context.empty() ? "no stated purpose" : escaped(request.context));
  add("op", std::string(request.weighted ? "weighted " : "") + name_of(request.reduction.op));
  add("whether ranks in join() count", request.over_active ? "no" : "yes");
  add("prescale_factor", shortest(request.reduction.prescale));
  add("postscale_factor", shortest(request.reduction.postscale));
  add("compression", request.wire ? name_of(*request.wire) : "none");
  add("root_rank", std::to_string(group.ranks[request.root]));
  add("the number of tensors", std::to_string(request.tensors.size()));
  for (const Tensor& tensor : request.tensors) {
    const std::string label = label_of(request, tensor);
    add("the position of " + label, std::to_string(tensor.position));
    add("the dtype of " + label, name_of(tensor.dtype));
    add("what carries " + label, tensor.external ? "torch.distributed" : "the host");
    const bool gathers_scalar = request.has_own_rows() && tensor.shape.empty();
    add("the shape of " + label,
        gathers_scalar ? "(any,)" : tuple_of(tensor.shape, request.has_own_rows()));
    add("the memory layout of " + label,
        tensor.axis_order.empty() ? "row-major" : "axis order " + tuple_of(tensor.axis_order));
  }
  return text;
}

std::string explain_mismatch(const Request& request, const std::vector<std::string>& descriptions,
                             const std::vector<int>& speakers, const Group& group) {
  const std::string opening = "Ranks disagree in " + group.title_of(request) + " on ";
  const std::string remedy = ". No tensor was changed. Make the same call on every rank.";
  std::vector<std::istringstream> readers(descriptions.begin(), descriptions.end());
  std::vector<std::string> aspects(readers.size()), values(readers.size());
  const int first = *std::ranges::find_if(speakers, [](int rank) { return rank != kNoSpeaker; });
  while (readers[first]) {
    for (std::size_t rank = 0; rank < readers.size(); ++rank) {
      std::getline(std::getline(readers[rank], aspects[rank], '\t'), values[rank]);
    }
    const auto agrees = [&](int rank) {
      return rank == kNoSpeaker || values[rank] == values[first];
    };
    if (std::ranges::all_of(speakers, agrees)) continue;
    std::vector<std::string> by_rank;
    for (const int rank : speakers) by_rank.push_back(rank == kNoSpeaker ? "" : values[rank]);
    return opening + aspects[first] + ": " + group.list_by_value(by_rank) + remedy;
  }
  return opening + "its details" + remedy;
}

}  // namespace distopt
