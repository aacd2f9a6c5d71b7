// Plain values as a stream, for the messages that ranks exchange about their requests.
#pragma once

#include <span>

#include "collectives/stream.h"

namespace distopt {

template <class T>
Stream stream_over(std::span<T> values) {
  Stream stream;
  std::byte* data = reinterpret_cast<std::byte*>(values.data());
  stream.append(data, data, values.size_bytes());
  return stream;
}

}  // namespace distopt
