#include "engine/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "errors.h"

namespace distopt {
namespace {

constexpr std::string_view kEnding = "\n]\n";

}  // namespace

std::string json_text(std::string_view text) {
  std::string result(1, '"');
  for (const unsigned char letter : text) {
    if (letter < 0x20 || letter == '"' || letter == '\\') {
      char code[8];
      std::snprintf(code, sizeof code, "\\u%04x", letter);
      result += code;
    } else {
      result += static_cast<char>(letter);
    }
  }
  return result += '"';
}

TraceFile::TraceFile(std::string path, const std::string& first_event)
    : path_(std::move(path)),
      // Opening a pipe would otherwise wait for a reader.
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (descriptor_ < 0) fail(errno);
  try {
    // Unlike flock, this lock is not inherited by a data loader's workers.
    if (lockf(descriptor_, F_TLOCK, 0) && (errno == EAGAIN || errno == EACCES)) {
      throw Error("The timeline cannot be written to " + json_text(path_) +
                  ", which another job is writing. Give each job a path of its own.");
    }
    if (ftruncate(descriptor_, 0) && errno != EINVAL) fail(errno);  // a device has no length
    append("[\n" + first_event);
  } catch (const Error&) {
    close(descriptor_);
    throw;
  }
}

TraceFile::~TraceFile() { close(descriptor_); }

void TraceFile::append(std::string events) {
  const off_t bytes = events.size();
  if (!write_at_end(events += kEnding)) {
    const int error = errno;
    if (ftruncate(descriptor_, end_) == 0 && end_) write_at_end(kEnding);
    fail(error);
  }
  end_ += bytes;
}

bool TraceFile::write_at_end(std::string_view text) const {
  for (std::size_t done = 0; done < text.size();) {
    const ssize_t count = pwrite(descriptor_, text.data() + done, text.size() - done, end_ + done);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

void TraceFile::fail(int error) const {
  throw Error("The timeline cannot be written to " + json_text(path_) + " on rank 0: " +
              std::strerror(error) + ". Name a regular file in a folder that exists and has room.");
}

}  // namespace distopt
