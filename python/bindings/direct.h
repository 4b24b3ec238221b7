// A whole call on torch tensors in one step: it reads the inputs, allocates the results and runs the port.
// python/tilewise/torch/direct.py describes the route.
#pragma once

#include <optional>
#include <string>

#include "arguments.h"
#include "exchange.h"
#include "port.h"

namespace tilewise::python {

struct Direct {
  Exchange exchange;
  py::tuple plain_types;  // those whose memory holds their values
  py::object empty;       // (shape, strides, dtype) -> a new tensor
  py::dict remembered;    // (purpose, form of the inputs) -> {name of a result: (shape, strides, dtype)}
  py::object first_time;  // (such a key, values) -> {name of a result: a new tensor}, or None to decline

  // Returns the results by name. None means that the call was declined, and that nothing has run.
  template <class Scratch>
  py::object attend(const py::dict& values, const py::dict& settings, const py::object& purpose,
                    const Scratch& scratch) const {
    Arguments arguments;
    const std::optional<std::string> form = read(values, arguments);
    if (!form) return py::none();
    const py::object results = allocate(py::make_tuple(purpose, py::bytes(*form)), values, arguments);
    if (results.is_none()) return results;
    arguments.configure(settings);
    const Outcome outcome = run(arguments.args, scratch);
    if (outcome.refused()) return py::none();
    outcome.raise_unless_ok();
    return results;
  }

  bool has_plain_type(py::handle x) const {
    for (const py::handle type : plain_types)
      if (py::type::handle_of(x).is(type)) return true;
    return false;
  }

 private:
  bool is_plain(py::handle x) const {
    static const Attribute is_neg("is_neg");
    return has_plain_type(x) && is_neg.call(x).ptr() == Py_False;
  }

  // Returns all that is known of the tensors but their addresses, or nothing unless they are plain and on one device.
  std::optional<std::string> read(const py::dict& values, Arguments& arguments) const {
    static const Attribute requires_grad("requires_grad");
    std::string form;
    form.reserve(512);
    std::optional<int64_t> first_device;
    bool usable = true;
    try {
      arguments.set(values, [&](std::string_view name, py::handle x) {
        usable = usable && is_plain(x);
        if (!usable) return tilewise_tensor{};
        const auto [tensor, device] = exchange.read(name, x);
        if (!first_device) first_device = device;
        usable = device == *first_device;
        form.append(name).push_back(requires_grad.of(x).ptr() == Py_True);
        form.append(reinterpret_cast<const char*>(&tensor) + sizeof tensor.data, sizeof tensor - sizeof tensor.data);
        return tensor;
      });
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      usable = false;
    } catch (const py::builtin_exception&) {
      usable = false;
    }
    const int32_t given_out = arguments.args.out.dtype;
    if (!usable || (given_out != TILEWISE_ABSENT && given_out != arguments.out_dtype())) return std::nullopt;
    form.push_back(static_cast<char>(arguments.out_dtype()));
    return form;
  }

  py::object allocate(const py::tuple& key, const py::dict& values, Arguments& arguments) const {
    const auto forms = py::reinterpret_borrow<py::dict>(PyDict_GetItem(remembered.ptr(), key.ptr()));
    if (!forms) {
      const py::object results = first_time(key, values);
      if (!results.is_none()) arguments.set(results, tensor_of);
      return results;
    }
    const py::dict results;
    for (const auto& [label, value] : forms) {
      const std::string_view name = text_of(label);
      const auto form = py::reinterpret_borrow<py::tuple>(value);
      const py::object x = owned(PyObject_Call(empty.ptr(), form.ptr(), nullptr));
      results[label] = x;
      arguments.field(kTensorFields, name) = torch_tensor(name, x, form[0], form[1], form[2]);
    }
    return results;
  }
};

}  // namespace tilewise::python
