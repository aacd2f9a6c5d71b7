// Two ops, registered through TensorFlow's C API, whose functions are looked up at run time.
//
// DistoptExchange is for allreduce and broadcast, whose results have the inputs' shapes.
// Its input `watched` is what the replica's check reads.
// DistoptExchangeRows is for the collectives that decide how many rows a result has.
// Neither reads its input `order`: TensorFlow runs the users of one resource in program order.
// The kernels are synchronous, because the C API's asynchronous ones crash in TensorFlow 2.16.
#include <dlfcn.h>

#include <cstring>
#include <numeric>

#include "bindings/graphs.h"
#include "errors.h"

namespace distopt::graphs {
namespace {

// TensorFlow's opaque types.
struct Status;
struct TfTensor;
struct Context;
struct ShapeContext;
struct Shape;
struct Builder;

using Compute = void(void*, Context*);
using InferShapes = void(ShapeContext*, Status*);
using Free = void(void*, std::size_t, void*);
using Dims = const std::int64_t*;

void* require_symbol(const char* name) {
  if (void* symbol = find_in_tensorflow(name)) return symbol;
  throw Error(std::string("This TensorFlow lacks ") + name + "; install version 2.16 or later.");
}

#define TF_FUNCTION(name, ...)           \
  std::add_pointer_t<__VA_ARGS__> name = \
      reinterpret_cast<std::add_pointer_t<__VA_ARGS__>>(require_symbol("TF_" #name))

struct Api {
  TF_FUNCTION(NewStatus, Status*());
  TF_FUNCTION(DeleteStatus, void(Status*));
  TF_FUNCTION(SetStatus, void(Status*, int, const char*));
  TF_FUNCTION(GetCode, int(Status*));
  TF_FUNCTION(Message, const char*(Status*));

  TF_FUNCTION(NewTensor, TfTensor*(int, Dims, int, void*, std::size_t, Free*, void*));
  TF_FUNCTION(DeleteTensor, void(TfTensor*));
  TF_FUNCTION(TensorType, int(TfTensor*));
  TF_FUNCTION(NumDims, int(TfTensor*));
  TF_FUNCTION(Dim, std::int64_t(TfTensor*, int));
  TF_FUNCTION(TensorData, std::byte*(TfTensor*));

  TF_FUNCTION(NumOutputs, int(Context*));
  TF_FUNCTION(GetInput, void(Context*, int, TfTensor**, Status*));
  TF_FUNCTION(SetOutput, void(Context*, int, TfTensor*, Status*));
  TF_FUNCTION(AllocateOutput, TfTensor*(Context*, int, int, Dims, int, std::size_t, Status*));
  TF_FUNCTION(ForwardInputOrAllocateOutput,
              TfTensor*(Context*, const int*, int, int, Dims, int, int*, Status*));
  TF_FUNCTION(OpKernelContext_Failure, void(Context*, Status*));

  TF_FUNCTION(NewShapeHandle, Shape*());
  TF_FUNCTION(DeleteShapeHandle, void(Shape*));
  TF_FUNCTION(ShapeInferenceContextNumInputs, std::int64_t(ShapeContext*));
  TF_FUNCTION(ShapeInferenceContextGetInput, void(ShapeContext*, int, Shape*, Status*));
  TF_FUNCTION(ShapeInferenceContextSetOutput, void(ShapeContext*, int, Shape*, Status*));
  TF_FUNCTION(ShapeInferenceContextSetUnknownShape, void(ShapeContext*, Status*));

  TF_FUNCTION(NewOpDefinitionBuilder, Builder*(const char*));
  TF_FUNCTION(OpDefinitionBuilderAddAttr, void(Builder*, const char*));
  TF_FUNCTION(OpDefinitionBuilderAddInput, void(Builder*, const char*));
  TF_FUNCTION(OpDefinitionBuilderAddOutput, void(Builder*, const char*));
  TF_FUNCTION(OpDefinitionBuilderSetIsStateful, void(Builder*, bool));
  TF_FUNCTION(OpDefinitionBuilderSetShapeInferenceFunction, void(Builder*, InferShapes*));
  TF_FUNCTION(RegisterOpDefinition, void(Builder*, Status*));
  TF_FUNCTION(NewKernelBuilder, Builder*(const char*, const char*, void*, Compute*, void*));
  TF_FUNCTION(RegisterKernelBuilder, void(const char*, Builder*, Status*));
};

const Api* tf = nullptr;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<TfTensor> own(TfTensor* tensor) { return {tensor, tf->DeleteTensor}; }
Owned<Status> new_status() { return {tf->NewStatus(), tf->DeleteStatus}; }

void check(Status* status) {
  if (tf->GetCode(status)) throw Error(tf->Message(status));
}

// By the values of TF_DataType.
constexpr int kTfInt64 = 9;
constexpr std::pair<int, DType> kDTypes[] = {
    {1, DType::Float32},     {2, DType::Float64},      {3, DType::Int32},
    {4, DType::UInt8},       {5, DType::Int16},        {6, DType::Int8},
    {8, DType::Complex64},   {kTfInt64, DType::Int64}, {10, DType::Bool},
    {14, DType::BFloat16},   {17, DType::UInt16},      {18, DType::Complex128},
    {19, DType::Float16},    {22, DType::UInt32},      {23, DType::UInt64},
    {24, DType::Float8E5M2}, {25, DType::Float8E4M3FN}};

DType dtype_of(int code) {
  for (const auto& [known, dtype] : kDTypes) {
    if (known == code) return dtype;
  }
  throw std::invalid_argument("distopt cannot send TensorFlow's dtype " + std::to_string(code));
}

int code_of(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &std::pair<int, DType>::second)->first;
}

// The context keeps the memory alive. A reference of our own would stop it from being forwarded.
Tensor input(Context* context, int index, Status* status) {
  TfTensor* given = nullptr;
  tf->GetInput(context, index, &given, status);
  const auto release = own(given);
  check(status);
  Tensor tensor;
  tensor.in = tf->TensorData(given);
  tensor.dtype = dtype_of(tf->TensorType(given));
  tensor.shape.resize(tf->NumDims(given));
  for (int axis = 0; axis < std::ssize(tensor.shape); ++axis) {
    tensor.shape[axis] = tf->Dim(given, axis);
  }
  tensor.position = index;
  return tensor;
}

// The inputs begin with `count` tensors and the call.
Call read_inputs(Context* context, int count, Status* status) {
  const Tensor bytes = input(context, count, status);
  const Call call = read_call({bytes.in, bytes.bytes()});
  call.request->tensors.reserve(count);
  for (int i = 0; i < count; ++i) call.request->tensors.push_back(input(context, i, status));
  return call;
}

void exchange(Context* context, Status* status) {
  const int count = tf->NumOutputs(context);
  const Call call = read_inputs(context, count, status);
  for (int i = 0; i < count; ++i) {
    Tensor& tensor = call.request->tensors[i];
    int forwarded;
    const auto output = own(tf->ForwardInputOrAllocateOutput(
        context, &i, 1, i, tensor.shape.data(), tensor.shape.size(), &forwarded, status));
    check(status);
    tensor.out = tf->TensorData(output.get());
  }
  run(call, [&](int i) { return input(context, count + 1 + i, status); });
}

void set_rows(Context* context, const Tensor& like, std::int64_t rows, const Rows& result,
              Status* status) {
  std::vector<std::int64_t> shape = like.shape;
  shape.resize(std::max<std::size_t>(shape.size(), 1));
  shape[0] = rows;
  Free* const drop = [](void*, std::size_t, void* owner) {
    delete static_cast<std::shared_ptr<std::byte>*>(owner);
  };
  const auto output =
      own(tf->NewTensor(code_of(like.dtype), shape.data(), shape.size(), result.data.get(),
                        result.bytes, drop, new std::shared_ptr(result.data)));
  tf->SetOutput(context, like.position, output.get(), status);
  check(status);
}

void exchange_rows(Context* context, Status* status) {
  const int count = tf->NumOutputs(context) - 1;
  const Call call = read_inputs(context, count, status);
  Request* const request = call.request.get();
  if (request->kind == Kind::Alltoall) {
    const Tensor splits = input(context, count + 1, status);
    const auto* first = reinterpret_cast<const std::int64_t*>(splits.in);
    request->splits.assign(first, first + splits.bytes() / sizeof *first);
  }
  const int rank = run(call);

  std::vector<std::int64_t> all_counts;
  for (int i = 0; i < count; ++i) {
    const std::vector<std::int64_t>& counts = request->results.at(i).counts;
    const std::int64_t rows = request->kind == Kind::Reducescatter
                                  ? counts[rank]
                                  : std::reduce(counts.begin(), counts.end());
    set_rows(context, request->tensors[i], rows, request->results[i], status);
    all_counts.insert(all_counts.end(), counts.begin(), counts.end());
  }
  const std::int64_t shape[] = {count, count ? std::ssize(all_counts) / count : 0};
  const std::size_t bytes = all_counts.size() * sizeof(std::int64_t);
  const auto output = own(tf->AllocateOutput(context, count, kTfInt64, shape, 2, bytes, status));
  check(status);
  if (bytes) std::memcpy(tf->TensorData(output.get()), all_counts.data(), bytes);
}

template <void kBody(Context*, Status*)>
void compute(void*, Context* context) {
  const auto status = new_status();
  try {
    kBody(context, status.get());
  } catch (const std::exception&) {
    const Failure failure = current_failure();
    tf->SetStatus(status.get(), failure.code, failure.message.c_str());
    tf->OpKernelContext_Failure(context, status.get());
  }
}

void keep_shapes(ShapeContext* context, Status* status) {
  const Owned<Shape> shape(tf->NewShapeHandle(), tf->DeleteShapeHandle);
  // The context does not tell how many outputs there are, but refuses one too many.
  const auto outcome = new_status();
  for (int i = 0; i < tf->ShapeInferenceContextNumInputs(context); ++i) {
    tf->ShapeInferenceContextGetInput(context, i, shape.get(), status);
    tf->ShapeInferenceContextSetOutput(context, i, shape.get(), outcome.get());
  }
}

void register_op(const char* name, std::initializer_list<const char*> inputs,
                 std::initializer_list<const char*> outputs, InferShapes* shapes, Compute* kernel,
                 const char* attribute = nullptr) {
  const auto status = new_status();
  Builder* op = tf->NewOpDefinitionBuilder(name);
  tf->OpDefinitionBuilderAddAttr(op, "T: list(type) >= 0");
  tf->OpDefinitionBuilderAddAttr(op, "N: int >= 0");
  if (attribute) tf->OpDefinitionBuilderAddAttr(op, attribute);
  for (const char* spec : inputs) tf->OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) tf->OpDefinitionBuilderAddOutput(op, spec);
  tf->OpDefinitionBuilderSetIsStateful(op, true);
  tf->OpDefinitionBuilderSetShapeInferenceFunction(op, shapes);
  tf->RegisterOpDefinition(op, status.get());
  check(status.get());
  tf->RegisterKernelBuilder(name, tf->NewKernelBuilder(name, "CPU", nullptr, kernel, nullptr),
                            status.get());
  check(status.get());
}

}  // namespace

void* find_in_tensorflow(const char* symbol) {
  for (const char* name : {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"}) {
    void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
    if (void* found = library ? dlsym(library, symbol) : nullptr) return found;
  }
  return nullptr;
}

void register_tensorflow_ops() {
  if (tf) return;
  tf = new Api;
  register_op("DistoptExchange", {"tensors: T", "call: uint8", "watched: W", "order: N * resource"},
              {"results: T"}, keep_shapes, compute<exchange>, "W: list(type) >= 0 = []");
  register_op("DistoptExchangeRows",
              {"tensors: T", "call: uint8", "splits: int64", "order: N * resource"},
              {"results: T", "counts: int64"}, tf->ShapeInferenceContextSetUnknownShape,
              compute<exchange_rows>);
}

}  // namespace distopt::graphs
