// Autograd's node for a call that took the direct route. python/tilewise/torch/node.py describes it.
#pragma once

#include "direct.h"

namespace tilewise::python {

// `Function.forward` for a call that has run. Its arguments are ctx, (call, out, lse, with_lse), and the tensors.
inline py::object save(const py::args& given) {
  static const Attribute call("call"), to_save("to_save"), materialize_grads("materialize_grads");
  const py::object ctx = given[0];
  const py::tuple done = given[1], results = py::make_tuple(done[1], done[2]);
  call.set(ctx, done[0]);
  to_save.set(ctx, owned(PyTuple_GetSlice(given.ptr(), 2, Py_ssize_t(given.size()))) + results);
  if (!done[3].cast<bool>()) return results[0];
  materialize_grads.set(ctx, Py_False);
  return results;
}

struct Node {
  Direct direct;
  py::object apply;       // of a Function whose forward is `save`
  py::tuple unusual;      // functions without arguments; if one is true, the backward pass goes the general way
  py::object forward_ad;  // torch's module
  py::object plan;        // (names of the inputs, needs_input_grad, gpu) -> (purpose, names of their gradients)
  py::object settings;    // (backend, gpu) -> the settings of a call
  py::object general;     // (ctx, saved tensors, dout, dlse) -> the gradients
  py::object byte;        // the dtype of a workspace
  py::object current_gpu, current_stream;

  // Returns `out`, or `(out, lse)`, as autograd's results of a call that has run.
  py::object record(const py::dict& values, const py::str& backend, const py::object& out, const py::object& lse,
                    bool with_lse) const {
    static const Attribute none(""), out_name("out"), lse_name("lse");
    py::list names, given(1);
    const py::dict scalars;
    for (const auto& [name, value] : values) {
      if (direct.has_plain_type(value)) {
        names.append(name);
      } else {
        scalars[name] = value;
      }
    }
    if (PyList_Sort(names.ptr())) throw py::error_already_set();  // every route must save in one order
    for (const py::handle name : names) given.append(values[name]);
    const py::tuple sorted(names);
    const py::tuple call = py::make_tuple(py::make_tuple(none.name()) + sorted,
                                          sorted + py::make_tuple(out_name.name(), lse_name.name()), scalars, backend);
    given[0] = py::make_tuple(call, out, lse, with_lse);
    return owned(PyObject_Call(apply.ptr(), py::tuple(given).ptr(), nullptr));
  }

  py::object backward(const py::object& ctx, const py::object& dout, const py::object& dlse) const {
    static const Attribute saved_tensors("saved_tensors");
    const py::tuple saved = saved_tensors.of(ctx);  // a checkpoint gives them only once
    const py::object gradients = is_usual(dout) ? directly(ctx, saved, dout, dlse) : py::none();
    return gradients.is_none() ? general(ctx, saved, dout, dlse) : gradients;
  }

 private:
  bool is_usual(const py::object& dout) const {
    static const Attribute level("_current_level"), stride("stride");
    for (const py::handle test : unusual)
      if (py::bool_(owned(PyObject_CallNoArgs(test.ptr())))) return false;
    if (level.of(forward_ad).cast<int>() >= 0 || !direct.has_plain_type(dout)) return false;
    const py::tuple strides = stride.call(dout);
    return strides[strides.size() - 1].cast<int64_t>() == 1;
  }

  // Returns None if the call is declined.
  py::object directly(const py::object& ctx, const py::tuple& saved, const py::object& dout,
                      const py::object& dlse) const {
    static const Attribute call_of("call"), needed("needs_input_grad"), get_device("get_device"), dout_name("dout"),
        dlse_name("dlse"), is_here(kOnGpu ? "is_cuda" : "is_cpu");
    const py::object gpu = get_device.call(dout);
    if (is_here.of(dout).ptr() != Py_True || (kOnGpu && !gpu.equal(current_gpu()))) return py::none();

    const py::tuple call = call_of.of(ctx), names = call[1];
    const py::dict values = owned(PyDict_Copy(py::object(call[2]).ptr()));
    for (size_t i = 0; i < names.size(); i++) values[names[i]] = saved[i];
    values[dout_name.name()] = dout;
    if (!dlse.is_none()) values[dlse_name.name()] = dlse;

    const py::tuple planned = plan(call[0], needed.of(ctx), gpu), returned = planned[1];
    const auto scratch = [&](size_t bytes) { return direct.empty(py::make_tuple(bytes), py::make_tuple(1), byte); };
    const py::object results = direct.attend(values, settings_for(call[3], gpu), planned[0], scratch);
    if (results.is_none()) return results;
    const py::tuple gradients(returned.size());
    for (size_t i = 0; i < returned.size(); i++) {
      const py::object name = returned[i];
      gradients[i] = name.is_none() ? name : py::object(results[name]);
    }
    return gradients;
  }

  py::dict settings_for(const py::object& backend, const py::object& gpu) const {
    static const Attribute stream("stream");
    if (!kOnGpu || text_of(backend).find(':') != std::string_view::npos) return settings(backend, gpu);
    const py::dict only_stream;
    only_stream[stream.name()] = current_stream(gpu);
    return only_stream;
  }
};

}  // namespace tilewise::python
