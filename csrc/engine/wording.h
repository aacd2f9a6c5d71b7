// Requests and ranks, in the words of an error message.
#pragma once

#include <string>
#include <vector>

#include "engine/request.h"

namespace distopt {

// "allreduce 'loss'". Users' text is escaped and shortened, so it cannot break a log's lines.
std::string title_of(const Request& request);

// "rank 3" or "ranks 0-2, 5", from ascending ranks. With `hosts`, each host is named too.
std::string list_ranks(const std::vector<int>& ranks);
std::string list_ranks(const std::vector<int>& ranks, const std::vector<std::string>& hosts);

// "float32 on ranks 0-2; int32 on rank 3", from one value per rank.
std::string list_by_value(const std::vector<std::string>& values);

// What ranks must agree on, as lines of "aspect<TAB>value".
std::string describe(const Request& request);

// Names the first aspect in which descriptions differ. Rank r's is descriptions[speakers[r]].
std::string explain_mismatch(const Request& request, const std::vector<std::string>& descriptions,
                             const std::vector<int>& speakers);

}  // namespace distopt
