#include "kernels/lossy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace distopt {

void orthonormalise(float* rows, std::size_t count, std::size_t length) {
  constexpr double kRounding = 1e-6;  // of float32, beside the row's own length
  std::vector<double> row(length);
  const auto dot = [&](const auto* other) {
    return std::inner_product(row.begin(), row.end(), other, 0.0);
  };
  for (std::size_t i = 0; i < count; ++i) {
    std::copy_n(rows + i * length, length, row.begin());
    const double before = std::sqrt(dot(row.data()));
    for (const float* earlier = rows; earlier < rows + i * length; earlier += length) {
      const double along = dot(earlier);
      for (std::size_t k = 0; k < length; ++k) row[k] -= along * earlier[k];
    }
    const double after = std::sqrt(dot(row.data()));
    const double factor = after <= kRounding * before ? 0 : 1 / after;  // NaN stays
    std::ranges::transform(row, rows + i * length, [&](double x) { return float(x * factor); });
  }
}

}  // namespace distopt
