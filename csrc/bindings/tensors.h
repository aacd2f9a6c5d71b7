// Reads Python's arrays and tensors in place, through DLPack or the buffer protocol.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>
#include <vector>

#include "engine/request.h"

namespace distopt::python {

namespace nb = nanobind;

// The core cannot work on this tensor where it lies, but could on a contiguous copy on the CPU.
struct NeedsCopy : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Accepts an object with DLPack's C exchange API or the buffer protocol, a DLPack capsule, or a
// pair (array, dtype name) for the types that NumPy itself lacks. The result points into `source`.
// Any dense layout is accepted, and recorded in `axis_order`.
Tensor view_of(nb::handle source, bool for_writing);

// Whether `source` is of a class that `view_of` reads by itself.
bool can_view(nb::handle source);

// Like `view_of`, for a framework's tensor on any device. The result's pointers must not be
// followed.
Tensor view_anywhere(nb::handle source);

// Throws NeedsCopy if two results would be written to the same memory.
void check_outputs_apart(const std::vector<Tensor>& tensors);

}  // namespace distopt::python
