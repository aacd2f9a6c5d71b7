// Element types and reduction operators.
#pragma once

#include <cstddef>
#include <cstdint>

namespace distopt {

enum class DType : std::uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  LongDouble,
  Complex32,
  Complex64,
  Complex128,
  ComplexLongDouble,
  // The 8-bit floats can be moved but not reduced.
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  Float8E8M0FNU,
};
inline constexpr int kDTypeCount = static_cast<int>(DType::Float8E8M0FNU) + 1;

enum class ReduceOp : std::uint8_t { Average, Sum, Min, Max, Product, Adasum };

std::size_t size_of(DType dtype);
const char* name_of(DType dtype);
const char* name_of(ReduceOp op);

// Throws std::invalid_argument if `op`, with a scale factor if `scaled`, has no meaning for
// `dtype`.
void check_reducible(DType dtype, ReduceOp op, bool scaled);

}  // namespace distopt
