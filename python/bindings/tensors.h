// Describes NumPy arrays and torch tensors to the C ABI. Nothing is copied.
// A torch tensor is read through its Python attributes or through exchange.h, so that no build depends on libtorch.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <string>
#include <string_view>

#include "common/formats.h"
#include "tilewise/tilewise.h"

namespace tilewise::python {

namespace py = pybind11;

// Takes the result of a function of Python's C API.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The name of an attribute or a key. pybind11 would make a new string for each look-up, which takes longer than the
// look-up.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(owned(PyUnicode_InternFromString(name)).release()) {}

  py::handle name() const { return name_; }
  py::object of(py::handle x) const { return owned(PyObject_GetAttr(x.ptr(), name_.ptr())); }
  py::object call(py::handle x) const { return owned(PyObject_CallMethodNoArgs(x.ptr(), name_.ptr())); }
  void set(py::handle x, py::handle value) const { py::setattr(x, name_, value); }

 private:
  py::handle name_;
};

inline int32_t format_named(std::string_view name, const std::string& format) {
  for (int32_t known = 1; known < kFormatCount; known++)
    if (format == kFormats[known].name) return known;
  throw py::type_error(std::string(name) + " has dtype " + format + ", which the native ports do not know");
}

// The tilewise_dtype of a dtype of NumPy or torch. Both are slow to print, so each is printed once.
inline int32_t format_of(std::string_view name, py::handle dtype) {
  static const py::handle seen = py::dict().release();
  if (PyObject* format = PyDict_GetItem(seen.ptr(), dtype.ptr())) return int32_t(PyLong_AsLong(format));
  const int32_t format = format_named(name, py::str(dtype).attr("removeprefix")("torch.").cast<std::string>());
  seen[dtype] = format;
  return format;
}

inline int32_t checked_rank(std::string_view name, size_t rank) {
  if (rank > 4) throw py::value_error(std::string(name) + " has more than 4 axes");
  return int32_t(rank);
}

inline tilewise_tensor numpy_tensor(std::string_view name, const py::array& array) {
  const int32_t rank = checked_rank(name, size_t(array.ndim()));
  tilewise_tensor tensor{const_cast<void*>(array.data()), format_of(name, array.dtype()), rank, {}, {}};
  for (int axis = 0; axis < rank; axis++) {
    if (array.shape(axis) > 1 && array.strides(axis) % array.itemsize())
      throw py::value_error(std::string(name) + " is misaligned; its strides must be multiples of its element size");
    tensor.shape[axis] = array.shape(axis), tensor.strides[axis] = array.strides(axis) / array.itemsize();
  }
  return tensor;
}

// For a caller that knows the form of `x` already.
inline tilewise_tensor torch_tensor(std::string_view name, py::handle x, const py::tuple& shape,
                                    const py::tuple& strides, py::handle dtype) {
  static const Attribute data_ptr("data_ptr");
  const int32_t rank = checked_rank(name, shape.size());
  tilewise_tensor tensor{PyLong_AsVoidPtr(data_ptr.call(x).ptr()), format_of(name, dtype), rank, {}, {}};
  for (int axis = 0; axis < rank; axis++) {
    tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape.ptr(), axis));
    tensor.strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides.ptr(), axis));
  }
  if (PyErr_Occurred()) throw py::error_already_set();
  return tensor;
}

// Raises for a tensor that is sparse, nested or without storage.
inline tilewise_tensor torch_tensor(std::string_view name, py::handle x) {
  static const Attribute shape("shape"), stride("stride"), dtype("dtype");
  return torch_tensor(name, x, shape.of(x), stride.call(x), dtype.of(x));
}

inline tilewise_tensor tensor_of(std::string_view name, py::handle value) {
  if (py::isinstance<py::array>(value)) return numpy_tensor(name, py::reinterpret_borrow<py::array>(value));
  return torch_tensor(name, value);
}

}  // namespace tilewise::python
