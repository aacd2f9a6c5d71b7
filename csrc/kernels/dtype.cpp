#include "kernels/dtype.h"

#include <stdexcept>
#include <string>

namespace distopt {
namespace {

struct Traits {
  const char* name;
  std::size_t bytes;
};

constexpr Traits kTraits[kDTypeCount] = {
    {"bool", 1},           {"int8", 1},
    {"int16", 2},          {"int32", 4},
    {"int64", 8},          {"uint8", 1},
    {"uint16", 2},         {"uint32", 4},
    {"uint64", 8},         {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"longdouble", sizeof(long double)},
    {"complex32", 4},      {"complex64", 8},
    {"complex128", 16},    {"clongdouble", 2 * sizeof(long double)},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
};

}  // namespace

std::size_t size_of(DType dtype) { return kTraits[static_cast<int>(dtype)].bytes; }

const char* name_of(DType dtype) { return kTraits[static_cast<int>(dtype)].name; }

const char* name_of(ReduceOp op) {
  constexpr const char* names[] = {"Average", "Sum", "Min", "Max", "Product", "Adasum"};
  return names[static_cast<int>(op)];
}

void check_reducible(DType dtype, ReduceOp op, bool scaled) {
  const auto refuse = [&](const std::string& what, const char* remedy) {
    throw std::invalid_argument(what + " is not defined for " + name_of(dtype) + " tensors; " +
                                remedy);
  };
  const auto op_text = [&] { return std::string("op=") + name_of(op); };
  if (op == ReduceOp::Adasum && (dtype < DType::Float16 || dtype > DType::Float64)) {
    refuse(op_text(), "convert them to float16, bfloat16, float32 or float64 first");
  } else if (dtype >= DType::Float8E4M3FN) {
    refuse(op_text(), "convert them to float32 first");
  } else if (dtype >= DType::Complex32 && (op == ReduceOp::Min || op == ReduceOp::Max)) {
    refuse(op_text(), "reduce the absolute value, or the real and imaginary parts");
  } else if (dtype == DType::Bool && op == ReduceOp::Average) {
    refuse(op_text(), "pass op=Max for 'any' or op=Min for 'all', or convert them to numbers");
  } else if (dtype == DType::Bool && scaled) {
    refuse("prescale_factor or postscale_factor", "convert them to numbers first");
  }
}

}  // namespace distopt
