// All that an optimizer asks of each gradient, in one pass: a deep model's have left the cache.
#include "bindings/module.h"

namespace distopt::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::tuple read_gradients(const nb::list& params, bool checks_values) {
  static PyObject* const kGrad = PyUnicode_InternFromString("grad");
  static PyObject* const kVersion = PyUnicode_InternFromString("_version");
  static PyObject* const kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  static PyObject* const kIsNeg = PyUnicode_InternFromString("is_neg");
  static PyObject* const kIsConj = PyUnicode_InternFromString("is_conj");

  nb::list gradients, references, versions;
  bool are_plain = checks_values;
  for (const nb::handle param : params) {
    const nb::object gradient = checked(PyObject_GetAttr(param.ptr(), kGrad));
    gradients.append(gradient);
    if (gradient.is_none()) {
      references.append(gradient);
      versions.append(gradient);
      continue;
    }
    PyObject* const tensor = gradient.ptr();
    references.append(checked(PyWeakref_NewRef(tensor, nullptr)));
    const nb::object version = nb::steal(PyObject_GetAttr(tensor, kVersion));
    if (!version) PyErr_Clear();  // a tensor of inference mode has none
    versions.append(version ? version : nb::none());
    are_plain = are_plain && checked(PyObject_GetAttr(tensor, kRequiresGrad)).is(Py_False) &&
                checked(PyObject_CallMethodNoArgs(tensor, kIsNeg)).is(Py_False) &&
                checked(PyObject_CallMethodNoArgs(tensor, kIsConj)).is(Py_False);
  }
  return nb::make_tuple(gradients, references, versions, are_plain);
}

void change_class(const nb::list& objects, nb::handle from, nb::handle to) {
  static PyObject* const kClass = PyUnicode_InternFromString("__class__");
  for (const nb::handle object : objects) {
    if (object.type().is(from) && PyObject_SetAttr(object.ptr(), kClass, to.ptr())) {
      throw nb::python_error();
    }
  }
}

}  // namespace

void bind_gradients(nb::module_& module) {
  module.def("read_gradients", read_gradients, "params"_a, "checks_values"_a);
  module.def("change_class", change_class);
}

}  // namespace distopt::python
