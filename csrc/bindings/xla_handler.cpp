// Collectives as a custom call of XLA's typed FFI, for JAX and TensorFlow on the CPU.
//
// The operands are the tensors, a token that only orders collectives, the call, and then an
// alltoall's splits or whatever the replica's check watches. The results are the tensors and the
// token. The structures below are the leading fields of those in XLA's C API, which only ever grow
// at the end within a major version.
#include <algorithm>
#include <cstring>

#include "bindings/graphs.h"
#include "errors.h"

namespace distopt::graphs {
namespace {

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
  void* payload;
};

// Every other structure begins with this.
struct Head {
  std::size_t struct_size;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major, minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

struct Buffer {
  Head head;
  int dtype;
  std::byte* data;
  std::int64_t rank;
  const std::int64_t* dims;
};

struct Buffers {
  Head head;
  std::int64_t size;
  const int* types;
  const Buffer* const* buffers;
};

struct NewError {
  Head head;
  const char* message;
  int code;
};

struct XlaError;
struct Frame;
using Handler = XlaError*(Frame*);

struct Text {
  const char* data;
  std::size_t size;
};

struct Registration {
  Head head;
  Text name, platform;
  Handler* earlier_stages[3];
  Handler* execute;
  void* later_fields[4];  // further stages, whose number depends on the version, and traits
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  XlaError* (*new_error)(NewError*);
  void* error_functions[2];
  XlaError* (*register_handler)(Registration*);
};

struct Frame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers operands, results;
};

constexpr int kMetadataExtension = 1;
constexpr int kMajorVersion = 0;

DType dtype_of(int code) {
  // clang-format off
  switch (code) {
    case 1:  return DType::Bool;
    case 2:  return DType::Int8;
    case 3:  return DType::Int16;
    case 4:  return DType::Int32;
    case 5:  return DType::Int64;
    case 6:  return DType::UInt8;
    case 7:  return DType::UInt16;
    case 8:  return DType::UInt32;
    case 9:  return DType::UInt64;
    case 10: return DType::Float16;
    case 11: return DType::Float32;
    case 12: return DType::Float64;
    case 15: return DType::Complex64;
    case 16: return DType::BFloat16;
    case 18: return DType::Complex128;
    case 19: return DType::Float8E5M2;
    case 20: return DType::Float8E4M3FN;
    case 24: return DType::Float8E5M2FNUZ;
    case 25: return DType::Float8E4M3FNUZ;
    case 33: return DType::Float8E8M0FNU;
  }
  // clang-format on
  throw std::invalid_argument("distopt cannot send XLA's element type " + std::to_string(code));
}

Tensor tensor_of(const Buffer& operand) {
  Tensor tensor;
  tensor.in = operand.data;
  tensor.dtype = dtype_of(operand.dtype);
  tensor.shape.assign(operand.dims, operand.dims + operand.rank);
  return tensor;
}

void execute(const Frame& frame) {
  const std::int64_t count = frame.results.size - 1;
  const Buffer& bytes = *frame.operands.buffers[count + 1];
  const Call call = read_call({bytes.data, static_cast<std::size_t>(bytes.dims[0])});
  const auto further = [&](int i) { return tensor_of(*frame.operands.buffers[count + 2 + i]); };
  Request& request = *call.request;
  const bool allocates = request.has_own_rows() || request.kind == Kind::Reducescatter;
  request.tensors.resize(count);
  for (std::int64_t i = 0; i < count; ++i) {
    Tensor& tensor = request.tensors[i] = tensor_of(*frame.operands.buffers[i]);
    tensor.out = allocates ? nullptr : frame.results.buffers[i]->data;
    tensor.position = i;
  }
  if (request.kind == Kind::Alltoall) {
    const Tensor splits = further(0);
    request.splits.resize(splits.bytes() / sizeof(std::int64_t));
    std::memcpy(request.splits.data(), splits.in, splits.bytes());
  }
  run(call, further);
  for (std::int64_t i = 0; allocates && i < count; ++i) {
    const Rows& rows = request.results.at(i);
    if (rows.bytes != tensor_of(*frame.results.buffers[i]).bytes()) {
      throw Error("this program was compiled for another number of ranks; compile it again.");
    }
    std::copy_n(rows.data.get(), rows.bytes, frame.results.buffers[i]->data);
  }
}

XlaError* handle(Frame* frame) {
  if (const Extension* query = frame->head.extension; query && query->type == kMetadataExtension) {
    // Some releases accept no minor version but their own, and what is used here is in all of them.
    Metadata& metadata = *static_cast<Metadata*>(query->payload);
    const int minor = frame->api ? frame->api->version.minor : 1;
    metadata.version = {{sizeof(Version)}, kMajorVersion, minor};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    execute(*frame);
    return nullptr;
  } catch (const std::exception&) {
    const Failure failure = current_failure();
    NewError error{{sizeof error}, failure.message.c_str(), failure.code};
    return frame->api->new_error(&error);
  }
}

}  // namespace

void* xla_handler() { return reinterpret_cast<void*>(handle); }

bool register_handler_with_tensorflow(const std::string& target) {
  const auto get_api = reinterpret_cast<const Api* (*)()>(find_in_tensorflow("XLA_FFI_GetApi"));
  if (!get_api || get_api()->version.major != kMajorVersion) return false;
  Registration registration{
      {sizeof registration}, {target.data(), target.size()}, {"Host", 4}, {}, handle, {}};
  return get_api()->register_handler(&registration) == nullptr;
}

}  // namespace distopt::graphs
