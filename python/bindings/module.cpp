// The extension modules tilewise._cpu and tilewise._cuda: this one source, linked to either port's C ABI.
#include "arguments.h"
#include "common/overlap.h"
#include "direct.h"
#include "node.h"
#include "port.h"

#ifdef TILEWISE_BIND_CUDA
#define MODULE _cuda
#else
#define MODULE _cpu
#endif

namespace tilewise::python {
namespace {

// `values` holds the results too.
void attention(const py::dict& values, const py::dict& settings, const py::object& scratch) {
  Arguments arguments;
  arguments.set(values, tensor_of);
  arguments.configure(settings);
  run(arguments.args, scratch).raise_unless_ok();
}

Direct direct(const py::object& capsule, py::tuple plain_types, py::object empty, py::dict remembered,
              py::object first_time) {
  return {Exchange(capsule), plain_types, empty, remembered, first_time};
}

// Returns `Node::record` as a function, and `Node::backward` as a method for the class of ctx.
py::tuple node(const Direct& route, const py::kwargs& given) {
  const Node made{route,
                  given["apply"],
                  given["unusual"],
                  given["forward_ad"],
                  given["plan"],
                  given["settings"],
                  given["general"],
                  given["byte"],
                  given["current_gpu"],
                  given["current_stream"]};
  const py::cpp_function record([made](const py::dict& values, const py::str& backend, const py::object& out,
                                       const py::object& lse,
                                       bool with_lse) { return made.record(values, backend, out, lse, with_lse); });
  const py::cpp_function backward([made](const py::object& ctx, const py::args& gradients) {
    return made.backward(ctx, gradients[0], gradients.size() > 1 ? py::object(gradients[1]) : py::none());
  });
  return py::make_tuple(record, owned(PyInstanceMethod_New(backward.ptr())));
}

void merge(const py::dict& values, const py::dict& settings) {
  const auto tensor = [&](const char* name) { return tensor_of(name, values[name]); };
  const uintptr_t stream = settings.contains("stream") ? settings["stream"].cast<uintptr_t>() : 0;
  const tilewise_merge_args args{sizeof args,     tensor("out_a"), tensor("lse_a"), tensor("out_b"),
                                 tensor("lse_b"), tensor("out"),   tensor("lse"),   reinterpret_cast<void*>(stream)};
  call_without_gil(PORT(merge), args).raise_unless_ok();
}

// Maps each path to None if it can run here, and otherwise to the reason why not.
py::dict paths() {
  py::dict result;
  const char* obstacle = nullptr;
  for (int32_t index = 0; const char* name = PORT(path)(index, &obstacle); index++)
    result[name] = obstacle ? py::object(py::str(obstacle)) : py::none();
  return result;
}

#ifndef TILEWISE_BIND_CUDA
using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;

// What every port checks of the results of a forward pass, for a call that goes to none.
void check_overlap(const py::dict& values) {
  Arguments arguments;
  arguments.set(values, tensor_of);
  Outcome outcome;
  outcome.status = guarded(&outcome.error, [&] { require_apart(arguments.args, Pass::kForward); });
  outcome.raise_unless_ok();
}

py::tuple merge_block(const Floats& scores, const Floats& values, float m, float total, const Floats& old_acc) {
  if (scores.ndim() != 1 || old_acc.ndim() != 1 || values.size() != scores.size() * old_acc.size())
    throw py::value_error("scores must be [n], values [n, Dv] and acc [Dv]");
  Floats acc(old_acc.size(), old_acc.data());
  Outcome outcome;
  outcome.status = tilewise_merge_block(scores.data(), values.data(), scores.size(), acc.size(), &m, &total,
                                        acc.mutable_data(), &outcome.error);
  outcome.raise_unless_ok();
  return py::make_tuple(m, total, acc);
}
#endif

}  // namespace
}  // namespace tilewise::python

PYBIND11_MODULE(MODULE, module) {
  namespace bound = tilewise::python;
  module.def("attention", bound::attention);
  module.def("merge", bound::merge);
  pybind11::class_<bound::Direct>(module, "Direct", pybind11::module_local())
      .def(pybind11::init(&bound::direct))
      .def("attend", &bound::Direct::attend<pybind11::object>);
  module.def("node", bound::node);
  module.def("save", bound::save);
  module.def("paths", bound::paths);
#ifndef TILEWISE_BIND_CUDA
  module.def("check_overlap", bound::check_overlap);
  module.def("merge_block", bound::merge_block);
#endif
}
