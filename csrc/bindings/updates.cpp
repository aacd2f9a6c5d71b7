// Binds the norm and optimizer kernels. distopt/_core.pyi describes the calls.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "bindings/gil.h"
#include "bindings/module.h"
#include "bindings/tensors.h"
#include "kernels/tensor_lists.h"

namespace distopt::python {
namespace {

using namespace nb::literals;
using OptionalList = std::optional<nb::list>;

bool is_float(DType dtype) { return DType::Float16 <= dtype && dtype <= DType::Float64; }
bool is_complex(DType dtype) { return DType::Complex32 <= dtype && dtype <= DType::Complex128; }

std::string label(const char* list, std::size_t index) {
  return std::string(list) + "[" + std::to_string(index) + "]";
}

[[noreturn]] void refuse_dtype(const std::string& what, DType dtype, const std::string& wanted) {
  throw nb::type_error((what + " is " + name_of(dtype) + ", but must be " + wanted).c_str());
}

std::vector<double> norms(const nb::list& tensors, double power, int threads) {
  if (!(power > 0)) throw std::invalid_argument("the power of a norm must be positive");
  std::vector<NormArgs> ranges;
  ranges.reserve(tensors.size());
  for (const nb::handle source : tensors) {
    const Tensor tensor = view_of(source, false);
    if (!is_float(tensor.dtype) && !is_complex(tensor.dtype)) {
      refuse_dtype(label("tensors", ranges.size()), tensor.dtype, "a float or complex type");
    }
    ranges.push_back({tensor.in, tensor.dtype, tensor.bytes() / size_of(tensor.dtype), power});
  }
  const WithoutGil released;
  return norm_all(ranges, threads);
}

// One of an update's lists, which has an entry for each parameter.
struct Column {
  const char* name;
  OptionalList tensors;
};

struct Columns {
  Column parameters, gradients;
  std::array<Column, 3> state;
  Column copies, averages;
};

// Turns the lists into ranges, and refuses whatever a kernel could not safely work on.
class RangeReader {
 public:
  explicit RangeReader(std::size_t count) : count_(count) {}

  std::vector<UpdateRange> read(const Columns& columns) {
    check_length(columns.parameters);
    std::vector<UpdateRange> ranges(count_);
    for (index_ = 0; index_ < count_; ++index_) {
      UpdateRange& range = ranges[index_];
      parameter_ = view_of(entry(columns.parameters), true);
      range.count = parameter_.bytes() / size_of(parameter_.dtype);
      range.parameter = accept(columns.parameters, parameter_, true);
      range.gradient = floats(columns.gradients, false);
      for (std::size_t i = 0; i < columns.state.size(); ++i) {
        const Floats state = floats(columns.state[i], true);
        if (state.data && state.dtype != parameter_.dtype) {
          refuse_dtype(label(columns.state[i].name, index_), state.dtype,
                       name_of(parameter_.dtype));
        }
        range.state[i] = state.data;
      }
      range.copy = floats(columns.copies, true);
      range.average = floats(columns.averages, true);
    }
    check_written_apart();
    return ranges;
  }

 private:
  struct Written {
    const std::byte *begin, *end;
    const char* list;
    std::size_t index;
  };

  void check_length(const Column& column) const {
    if (column.tensors->size() != count_) {
      throw std::invalid_argument(std::string(column.name) + " and settings differ in length");
    }
  }

  nb::object entry(const Column& column) const {
    if (!column.tensors) return nb::none();
    check_length(column);
    return (*column.tensors)[index_];
  }

  Floats floats(const Column& column, bool for_writing) {
    const nb::object source = entry(column);
    return source.is_none() ? Floats{} : accept(column, view_of(source, for_writing), for_writing);
  }

  Floats accept(const Column& column, const Tensor& tensor, bool for_writing) {
    if (!is_float(tensor.dtype)) {
      refuse_dtype(label(column.name, index_), tensor.dtype, "a 16-, 32- or 64-bit float");
    }
    if (tensor.shape != parameter_.shape) {
      throw std::invalid_argument(label(column.name, index_) + " lacks its parameter's shape");
    }
    if (tensor.axis_order != parameter_.axis_order) {
      throw NeedsCopy(label(column.name, index_) + " lacks its parameter's layout");
    }
    if (for_writing && tensor.bytes()) {
      written_.push_back({tensor.out, tensor.out + tensor.bytes(), column.name, index_});
    }
    return {tensor.out, tensor.dtype};
  }

  void check_written_apart() {
    std::ranges::sort(written_, {}, &Written::begin);
    for (std::size_t i = 1; i < written_.size(); ++i) {
      const Written &low = written_[i - 1], &high = written_[i];
      if (low.end > high.begin) {
        throw std::invalid_argument(label(low.list, low.index) + " and " +
                                    label(high.list, high.index) +
                                    " share memory; give each a tensor of its own");
      }
    }
  }

  std::size_t count_, index_ = 0;
  Tensor parameter_;
  std::vector<Written> written_;
};

void require_state(const UpdateRange& range, int slot, const char* list, std::size_t index) {
  if (range.count && range.gradient.data && !range.state[slot]) {
    throw std::invalid_argument(label(list, index) + " is missing");
  }
}

void adam_update(nb::list parameters, nb::list gradients, nb::list exp_avgs, nb::list exp_avg_sqs,
                 const std::vector<AdamSettings>& settings, OptionalList max_exp_avg_sqs,
                 OptionalList copies, OptionalList averages, int threads) {
  const auto ranges = RangeReader(settings.size())
                          .read({{"parameters", parameters},
                                 {"gradients", gradients},
                                 {{{"exp_avgs", exp_avgs},
                                   {"exp_avg_sqs", exp_avg_sqs},
                                   {"max_exp_avg_sqs", max_exp_avg_sqs}}},
                                 {"copies", copies},
                                 {"averages", averages}});
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    require_state(ranges[i], 0, "exp_avgs", i);
    require_state(ranges[i], 1, "exp_avg_sqs", i);
  }
  const WithoutGil released;
  update_all(ranges, settings, threads);
}

void bind_settings(nb::module_& module) {
  nb::enum_<AdamMath>(module, "AdamMath")
      .value("ApexAdam", AdamMath::ApexAdam)
      .value("ApexAdamW", AdamMath::ApexAdamW)
      .value("TorchAdam", AdamMath::TorchAdam)
      .value("TorchAdamW", AdamMath::TorchAdamW);

  nb::class_<AdamSettings>(module, "AdamSettings")
      .def(
          "__init__",
          [](AdamSettings* self, AdamMath math, double step, double lr, double beta1, double beta2,
             double eps, double weight_decay, bool bias_correction, bool maximize,
             double gradient_scale, double average_weight) {
            const UpdateSettings common{lr, weight_decay, maximize, gradient_scale, average_weight};
            new (self) AdamSettings{common, math, beta1, beta2, eps, step, bias_correction};
          },
          nb::kw_only(), "math"_a, "step"_a, "lr"_a, "beta1"_a, "beta2"_a, "eps"_a,
          "weight_decay"_a = 0.0, "bias_correction"_a = true, "maximize"_a = false,
          "gradient_scale"_a = 1.0, "average_weight"_a = 1.0);

  nb::class_<SgdSettings>(module, "SgdSettings")
      .def(
          "__init__",
          [](SgdSettings* self, double lr, double momentum, double dampening, bool nesterov,
             bool first_step, double weight_decay, bool maximize, double gradient_scale,
             double average_weight) {
            const UpdateSettings common{lr, weight_decay, maximize, gradient_scale, average_weight};
            new (self) SgdSettings{common, momentum, dampening, nesterov, first_step};
          },
          nb::kw_only(), "lr"_a, "momentum"_a = 0.0, "dampening"_a = 0.0, "nesterov"_a = false,
          "first_step"_a = false, "weight_decay"_a = 0.0, "maximize"_a = false,
          "gradient_scale"_a = 1.0, "average_weight"_a = 1.0);
}

}  // namespace

void bind_updates(nb::module_& module) {
  bind_settings(module);
  module.def("norms", norms, "tensors"_a, "power"_a, "threads"_a = 1);
  module.def("adam_update", adam_update, "parameters"_a, "gradients"_a, "exp_avgs"_a,
             "exp_avg_sqs"_a, "settings"_a, nb::kw_only(), "max_exp_avg_sqs"_a = nb::none(),
             "copies"_a = nb::none(), "averages"_a = nb::none(), "threads"_a = 1);
}

}  // namespace distopt::python
