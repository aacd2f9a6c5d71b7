// A file in Chrome's trace format, which is valid JSON after every write.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

namespace distopt {

// A JSON string, from UTF-8.
std::string json_text(std::string_view text);

class TraceFile {
 public:
  // Replaces what the file holds by `first_event`. Throws Error if that fails.
  TraceFile(std::string path, const std::string& first_event);
  TraceFile(const TraceFile&) = delete;
  ~TraceFile();

  // Each of `events` starts with a comma. Throws Error, and leaves the file as it was.
  void append(std::string events);

 private:
  bool write_at_end(std::string_view text) const;
  [[noreturn]] void fail(int error) const;

  std::string path_;
  int descriptor_;
  off_t end_ = 0;  // of the last event
};

}  // namespace distopt
