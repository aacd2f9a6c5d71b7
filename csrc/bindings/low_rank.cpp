// PowerSGD's kernels. distopt/_core.pyi documents them.
#include <nanobind/ndarray.h>

#include "bindings/gil.h"
#include "bindings/module.h"

namespace nb = nanobind;

namespace distopt::python {
namespace {

using Matrix = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

LowRank factors_of(const Matrix& matrix, const Matrix& left, const Matrix& right) {
  if (left.shape(0) != right.shape(0) || left.shape(1) != matrix.shape(0) ||
      right.shape(1) != matrix.shape(1)) {
    throw std::invalid_argument("the factors do not fit the matrix");
  }
  return {matrix.data(), matrix.shape(0), matrix.shape(1),
          left.shape(0), left.data(),     right.data()};
}

template <auto kKernel>
void run(const Matrix& matrix, const Matrix& left, const Matrix& right) {
  const LowRank factors = factors_of(matrix, left, right);
  const WithoutGil release;
  (kernels().lossy->*kKernel)(factors);
}

void project(const Matrix& matrix, const Matrix& left, const Matrix& right, const Matrix& gradient,
             float factor, const Matrix& residual) {
  const LowRank factors = factors_of(matrix, left, right);
  if (gradient.size() != matrix.size() || residual.size() != matrix.size()) {
    throw std::invalid_argument("the gradient or the residual does not fit the matrix");
  }
  const WithoutGil release;
  kernels().lossy->project(factors, gradient.data(), factor, residual.data());
}

}  // namespace

void bind_low_rank(nb::module_& module) {
  const auto matrix = nb::arg().noconvert();  // a copy would take the result with it
  module.def("project", project, matrix, matrix, matrix, matrix, nb::arg(), matrix);
  module.def("project_back", run<&LossyKernels::project_back>, matrix, matrix, matrix);
  module.def("expand", run<&LossyKernels::expand>, matrix, matrix, matrix);
  module.def("deflate", run<&LossyKernels::deflate>, matrix, matrix, matrix);
  module.def(
      "orthonormalise",
      [](const Matrix& rows) { orthonormalise(rows.data(), rows.shape(0), rows.shape(1)); },
      matrix);
}

}  // namespace distopt::python
