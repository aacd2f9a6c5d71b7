#include "bindings/tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

namespace distopt::python {
namespace {

using DlTensor = nb::dlpack::dltensor;

// The start of DLPack 1.x's table of functions, which a tensor class publishes in a capsule.
struct ExchangeApi {
  std::uint32_t major, minor;
  void* previous;
  void* unused[3];
  int (*view)(void* object, DlTensor* out);
};

[[noreturn]] void refuse_dtype(const std::string& what) {
  throw nb::type_error(("distopt cannot send " + what +
                        "; convert the tensor to a bool, integer, float or complex type")
                           .c_str());
}

std::optional<DType> sized(DType first, DType last, std::size_t bytes) {
  for (int i = static_cast<int>(first); i <= static_cast<int>(last); ++i) {
    if (size_of(DType(i)) == bytes && DType(i) != DType::BFloat16) return DType(i);
  }
  return std::nullopt;
}

DType dtype_of(nb::dlpack::dtype dtype) {
  const std::size_t bytes = dtype.lanes == 1 ? dtype.bits / 8 : 0;
  std::optional<DType> found;
  // clang-format off
  switch (dtype.code) {
    case 0:  found = sized(DType::Int8, DType::Int64, bytes); break;
    case 1:  found = sized(DType::UInt8, DType::UInt64, bytes); break;
    case 2:  found = sized(DType::Float16, DType::Float64, bytes); break;
    case 4:  return DType::BFloat16;
    case 5:  found = sized(DType::Complex32, DType::Complex128, bytes); break;
    case 6:  return DType::Bool;
    case 10: return DType::Float8E4M3FN;
    case 11: return DType::Float8E4M3FNUZ;
    case 12: return DType::Float8E5M2;
    case 13: return DType::Float8E5M2FNUZ;
    case 14: return DType::Float8E8M0FNU;
  }
  // clang-format on
  if (!found) refuse_dtype("DLPack type code " + std::to_string(dtype.code));
  return *found;
}

DType dtype_of(std::string_view format, std::size_t bytes) {
  std::optional<DType> found;
  if (format == "?") return DType::Bool;
  if (format.size() == 2 && format[0] == 'Z') {
    found = sized(DType::Complex64, DType::ComplexLongDouble, bytes);
  } else if (format.size() == 1) {
    const auto is_in = [&](std::string_view codes) { return codes.find(format[0]) != codes.npos; };
    if (is_in("efdg")) found = sized(DType::Float16, DType::LongDouble, bytes);
    if (is_in("bhilqn")) found = sized(DType::Int8, DType::Int64, bytes);
    if (is_in("BHILQN")) found = sized(DType::UInt8, DType::UInt64, bytes);
  }
  if (!found) refuse_dtype("elements of format '" + std::string(format) + "'");
  return *found;
}

DType dtype_named(std::string_view name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name == name_of(DType(i))) return DType(i);
  }
  refuse_dtype(std::string(name));
}

// `unit` is the stride of neighbouring elements.
template <class Int>
Tensor make_tensor(void* data, DType dtype, int ndim, const Int* shape, const Int* strides,
                   Int unit) {
  Tensor tensor;
  tensor.in = tensor.out = static_cast<std::byte*>(data);
  tensor.dtype = dtype;
  tensor.shape.assign(shape, shape + ndim);
  if (tensor.bytes() == 0) return tensor;
  if (!data) throw NeedsCopy("the tensor has no memory of its own");

  const auto is_dense = [&](auto axis_at) {
    Int expected = unit;
    for (int i = ndim; i--;) {
      if (shape[axis_at(i)] != 1 && strides[axis_at(i)] != expected) return false;
      expected *= shape[axis_at(i)];
    }
    return true;
  };
  if (!strides || is_dense([](int i) { return i; })) return tensor;
  std::vector<int>& order = tensor.axis_order;
  for (int axis = 0; axis < ndim; ++axis) order.push_back(axis);
  // The stride of an axis of length 1 means nothing, and must not make equal layouts differ.
  std::ranges::stable_sort(order, std::greater{},
                           [&](int axis) { return shape[axis] == 1 ? 0 : strides[axis]; });
  if (!is_dense([&](int i) { return order[i]; })) throw NeedsCopy("the tensor is not dense");
  return tensor;
}

Tensor view_of(const DlTensor& dl, bool anywhere) {
  if (!anywhere && dl.device.device_type != nb::device::cpu::value) {
    throw NeedsCopy("the tensor is not on the CPU");
  }
  void* data = dl.data ? static_cast<std::byte*>(dl.data) + dl.byte_offset : nullptr;
  return make_tensor<std::int64_t>(data, dtype_of(dl.dtype), dl.ndim, dl.shape, dl.strides, 1);
}

Tensor view_of_buffer(nb::handle source, bool for_writing) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(source.ptr(), &buffer, for_writing ? PyBUF_RECORDS : PyBUF_RECORDS_RO)) {
    throw nb::python_error();
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  return make_tensor(buffer.buf, dtype_of(buffer.format ? buffer.format : "B", buffer.itemsize),
                     buffer.ndim, buffer.shape, buffer.strides, buffer.itemsize);
}

// Remembers the last class, as a list's tensors nearly always share one. Runs under the GIL.
const ExchangeApi* exchange_api_of(nb::handle type) {
  static nb::handle known_type;
  static const ExchangeApi* known_api = nullptr;
  if (type.is(known_type)) return known_api;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  known_api = api && api->major == 1 && api->view ? api : nullptr;
  std::exchange(known_type, type.inc_ref()).dec_ref();
  return known_api;
}

Tensor view_of_object(nb::handle source, bool for_writing, bool anywhere) {
  if (PyTuple_CheckExact(source.ptr())) {
    Tensor tensor = view_of_buffer(source[0], for_writing);
    const DType dtype = dtype_named(nb::cast<nb::str>(source[1]).c_str());
    if (size_of(dtype) != size_of(tensor.dtype)) refuse_dtype("an array as a type of another size");
    tensor.dtype = dtype;
    return tensor;
  }
  if (PyCapsule_IsValid(source.ptr(), "dltensor")) {
    void* dl = PyCapsule_GetPointer(source.ptr(), "dltensor");
    return view_of(*static_cast<DlTensor*>(dl), anywhere);
  }
  const ExchangeApi* api = exchange_api_of(source.type());
  if (!api) return view_of_buffer(source, for_writing);
  DlTensor dl;
  if (api->view(source.ptr(), &dl)) {
    const std::string reason = nb::str(nb::python_error().value()).c_str();
    throw NeedsCopy("DLPack cannot describe the tensor: " + reason.substr(0, reason.find('\n')));
  }
  return view_of(dl, anywhere);
}

}  // namespace

Tensor view_of(nb::handle source, bool for_writing) {
  return view_of_object(source, for_writing, false);
}

bool can_view(nb::handle source) {
  return PyObject_CheckBuffer(source.ptr()) || PyCapsule_IsValid(source.ptr(), "dltensor") ||
         exchange_api_of(source.type());
}

Tensor view_anywhere(nb::handle source) { return view_of_object(source, false, true); }

void check_outputs_apart(const std::vector<Tensor>& tensors) {
  if (tensors.size() < 2) return;
  std::vector<std::pair<const std::byte*, const Tensor*>> starts;
  starts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes()) starts.emplace_back(tensor.out, &tensor);
  }
  std::ranges::sort(starts);
  for (std::size_t i = 1; i < starts.size(); ++i) {
    const Tensor &low = *starts[i - 1].second, &high = *starts[i].second;
    if (low.out + low.bytes() > high.out) {
      const auto [first, second] = std::minmax(low.position, high.position);
      throw NeedsCopy("tensors " + std::to_string(first) + " and " + std::to_string(second) +
                      " share memory, so they cannot both be written in place; pass each once");
    }
  }
}

}  // namespace distopt::python
