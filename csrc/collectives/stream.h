// Several stretches of memory seen as one sequence of bytes, so that small tensors share a step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/dtype.h"

namespace distopt {

// On AMD's Zen, the instruction behind a large memcpy is up to 15 times slower if the two addresses
// are nearly equal modulo the page size. Large arrays from malloc lie 16 bytes into a page.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t kLine = 64, kPage = 4096;
  const std::size_t gap = (std::uintptr_t(to) - std::uintptr_t(from)) % kPage;
  std::size_t done = 0;
  if (gap != 0 && (gap < kLine || gap > kPage - kLine)) {
    for (; done + kLine <= bytes; done += kLine) std::memcpy(to + done, from + done, kLine);
  }
  std::memcpy(to + done, from + done, bytes - done);
}

// How floats travel in a narrower type.
struct Rounding {
  DType stored{}, wire{};
  double before = 1;  // the factor on a contribution, before it is rounded
  double after = 1;   // the factor on a result, once it is wide again
};

// Offsets and sizes count the bytes as they travel. A stream that rounds converts in read() and
// write(), so no narrow copy of the whole ever exists.
class Stream {
 public:
  Stream() = default;
  explicit Stream(const Rounding& rounding);

  // Contributions are read from `in` and results written to `out`, which may be the same memory.
  // A side that the collective does not use may be null.
  void append(const std::byte* in, std::byte* out, std::size_t stored_bytes) {
    const std::size_t bytes = stored_bytes >> shift_;
    if (bytes) runs_.push_back({in, out, bytes_, bytes_ + bytes});
    bytes_ += bytes;
  }

  // Appends up to `limit` bytes of a stream, and takes over its rounding.
  void append_part(const Stream& other, std::size_t begin, std::size_t limit);

  Stream results() const;          // whose contributions are this one's results
  Stream without_results() const;  // to which write() does nothing

  bool rounds() const { return shift_ != 0; }
  void scale_results(double factor) { rounding_.after = factor; }

  std::size_t bytes() const { return bytes_; }

  // The size of the part from `begin` on, up to `limit`.
  std::size_t bytes_at(std::size_t begin, std::size_t limit) const {
    return begin < bytes_ ? std::min(limit, bytes_ - begin) : 0;
  }

  // Calls visit(in, out, offset, bytes) for each stretch of a part, with its offset in that part.
  template <class Visit>
  void for_each(std::size_t begin, std::size_t bytes, Visit visit) const {
    auto run = std::ranges::upper_bound(runs_, begin, {}, &Run::end);
    for (std::size_t done = 0; done < bytes; ++run) {
      const std::size_t skipped = begin + done - run->begin;
      const std::size_t taken = std::min(bytes - done, run->end - run->begin - skipped);
      const std::size_t stored = skipped << shift_;
      visit(run->in ? run->in + stored : nullptr, run->out ? run->out + stored : nullptr, done,
            taken);
      done += taken;
    }
  }

  void read(std::size_t begin, std::size_t bytes, std::byte* to) const {
    for_each(begin, bytes, [&](const std::byte* in, std::byte*, std::size_t at, std::size_t n) {
      rounds() ? narrow(in, to + at, n) : copy_bytes(to + at, in, n);
    });
  }

  void write(std::size_t begin, std::size_t bytes, const std::byte* from) const {
    for_each(begin, bytes, [&](const std::byte*, std::byte* out, std::size_t at, std::size_t n) {
      if (out) rounds() ? widen(from + at, out, n) : copy_bytes(out, from + at, n);
    });
  }

  // This rank's contribution is its own result, with no transport involved.
  void copy_through() const {
    for_each(0, bytes_, [](const std::byte* in, std::byte* out, std::size_t, std::size_t n) {
      if (in != out) copy_bytes(out, in, n);
    });
  }

 private:
  struct Run {
    const std::byte* in;
    std::byte* out;
    std::size_t begin, end;
  };

  void narrow(const std::byte* in, std::byte* to, std::size_t bytes) const;
  void widen(const std::byte* from, std::byte* out, std::size_t bytes) const;

  std::vector<Run> runs_;
  std::size_t bytes_ = 0;
  Rounding rounding_;
  int shift_ = 0;  // log2 of the stored bytes for each that travels
};

}  // namespace distopt
