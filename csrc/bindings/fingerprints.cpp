// Hashes nested Python values and the tensors in them. distopt/_core.pyi describes the call.
#include <algorithm>
#include <cmath>

#include "bindings/module.h"
#include "bindings/tensors.h"
#include "hash.h"

namespace distopt::python {
namespace {

using namespace nb::literals;

// Deeper values are left out, which also ends a list that holds itself. comparison.py agrees.
constexpr int kDeepest = 8;

enum Tag : std::uint64_t { kReal = 2, kInteger, kText, kSequence };

// A subclass of PyTorch's tensor that handles operations in Python may export memory it lacks.
bool is_wrapper_subclass(nb::handle source) {
  static const nb::handle name = PyUnicode_InternFromString("__torch_dispatch__");
  const nb::object handler = nb::getattr(source.type(), name, nb::none());
  return !handler.is_none() && !PyCFunction_Check(handler.ptr());
}

class Fingerprint {
 public:
  Fingerprint(double first, double last, nb::handle convert, nb::handle ignored)
      : first_(first), last_(last), convert_(convert), ignored_(ignored) {}

  std::uint64_t of(nb::handle value, int depth, bool is_converted = false) const {
    Hash hash;
    PyObject* const object = value.ptr();
    if (value.is_none() || depth > kDeepest) return 0;
    if (PyFloat_Check(object)) {
      hash.add(kReal);
      hash.add_real(PyFloat_AsDouble(object));
    } else if (PyLong_Check(object)) {
      hash.add(kInteger);
      hash.add(PyLong_AsUnsignedLongLongMask(object));
    } else if (PyUnicode_Check(object)) {
      hash.add(kText);
      for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(object); ++i) {
        hash.add(PyUnicode_READ_CHAR(object, i));
      }
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      hash.add(kSequence);
      for (const nb::handle each : value) hash.add(of(each, depth + 1));
    } else if (PyDict_Check(object)) {
      hash.add(of_dict(nb::borrow<nb::dict>(value), depth));
    } else if (const auto known = of_tensor(value)) {
      hash.add(*known);
    } else if (!is_converted && !convert_.is_none()) {
      return of(convert_(value, first_, last_), depth, true);
    } else {
      return 0;
    }
    return hash.value();
  }

 private:
  // A sum, so that the order of the keys does not count.
  std::uint64_t of_dict(const nb::dict& entries, int depth) const {
    std::uint64_t sum = 0;
    for (const auto [key, value] : entries) {
      const bool is_text = PyUnicode_Check(key.ptr());
      if (!is_text && !PyLong_Check(key.ptr())) continue;
      if (is_text && !ignored_.is_none() && PySet_Contains(ignored_.ptr(), key.ptr()) == 1)
        continue;
      Hash hash;
      hash.add(of(key, depth));
      hash.add(of(value, depth + 1));
      sum += hash.value();
    }
    return sum;
  }

  std::optional<std::uint64_t> of_tensor(nb::handle source) const {
    if (!can_view(source) || is_wrapper_subclass(source)) return std::nullopt;
    Tensor tensor;
    try {
      tensor = view_of(source, false);
    } catch (const std::exception&) {
      return std::nullopt;  // on a device, not dense, or of a type that the core lacks
    }
    const auto offset_at = [bytes = tensor.bytes()](double share) {
      const auto lines = static_cast<std::size_t>(std::ceil(share * bytes / kCacheLine));
      return std::min(lines * kCacheLine, bytes);
    };
    Hash hash;
    hash.add(static_cast<int>(tensor.dtype));
    for (const std::int64_t length : tensor.shape) hash.add(length);
    for (const int axis : tensor.axis_order) hash.add(axis);
    const std::size_t begin = offset_at(first_);
    hash.add(kernels().checksum(tensor.in + begin, offset_at(last_) - begin));
    return hash.value();
  }

  double first_, last_;
  nb::handle convert_, ignored_;
};

std::uint64_t fingerprint(nb::handle value, double first, double last, nb::handle convert,
                          nb::handle ignored) {
  if (!(0 <= first && first <= last && last <= 1)) {
    throw std::invalid_argument("first and last must be in order, from 0 to 1");
  }
  if (!ignored.is_none() && !PyAnySet_Check(ignored.ptr())) {
    throw nb::type_error("ignored must be a set");
  }
  return Fingerprint(first, last, convert, ignored).of(value, 0);
}

}  // namespace

void bind_fingerprints(nb::module_& module) {
  module.def("fingerprint", fingerprint, "value"_a.none(), "first"_a = 0.0, "last"_a = 1.0,
             "convert"_a = nb::none(), "ignored"_a = nb::none());
}

}  // namespace distopt::python
