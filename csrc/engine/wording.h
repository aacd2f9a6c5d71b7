// Requests and ranks, in the words of an error message.
#pragma once

#include <string>
#include <vector>

#include "engine/request.h"

namespace distopt {

// "allreduce 'loss'". Users' text is escaped and shortened, so it cannot break a log's lines.
std::string title_of(const Request& request);

// The members of a group. Its methods take their positions in it, and name their ranks in the job.
struct Group {
  explicit Group(std::vector<std::string> hosts);

  std::vector<std::string> hosts;
  std::vector<int> ranks;  // ascending
  int process_set = 0;     // negative for a group that is known only by its ranks

  // " in process set 2", or nothing for the whole job.
  std::string where() const;
  std::string title_of(const Request& request) const;

  // "rank 3" or "ranks 0-2, 5", from ascending positions.
  std::string list(const std::vector<int>& positions) const;
  std::string list_with_hosts(const std::vector<int>& positions) const;

  // "float32 on ranks 0-2; int32 on rank 3", from one value per member. Empty values are left out.
  std::string list_by_value(const std::vector<std::string>& values) const;
};

// What ranks must agree on, as lines of "aspect<TAB>value".
std::string describe(const Request& request, const Group& group);

// Names the first aspect in which descriptions differ. Rank r's is descriptions[speakers[r]].
inline constexpr int kNoSpeaker = -1;  // for a rank in join()
std::string explain_mismatch(const Request& request, const std::vector<std::string>& descriptions,
                             const std::vector<int>& speakers, const Group& group);

}  // namespace distopt
