// Calls the port that this module is linked to, without the GIL, and turns its failures into exceptions.
#pragma once

#include <chrono>

#include "tensors.h"

namespace tilewise::python {

#ifdef TILEWISE_BIND_CUDA
#define PORT(function) tilewise_cuda_##function
constexpr bool kOnGpu = true;
#else
#define PORT(function) tilewise_cpu_##function
constexpr bool kOnGpu = false;
#endif

struct Outcome {
  tilewise_status status = TILEWISE_OK;
  tilewise_error error;

  // Whether the port turned the call down, and wrote nothing.
  bool refused() const { return status == TILEWISE_INVALID_ARGUMENT || status == TILEWISE_UNSUPPORTED; }

  void raise_unless_ok() const {
    if (status == TILEWISE_OK) return;
    PyErr_SetString(status == TILEWISE_INVALID_ARGUMENT ? PyExc_ValueError
                    : status == TILEWISE_UNSUPPORTED    ? PyExc_NotImplementedError
                    : status == TILEWISE_OUT_OF_MEMORY  ? PyExc_MemoryError
                                                        : PyExc_RuntimeError,
                    error.message);
    throw py::error_already_set();
  }
};

template <class Args>
Outcome call_without_gil(tilewise_status (*function)(const Args*, tilewise_error*), const Args& args) {
  const py::gil_scoped_release released;
  Outcome outcome;
  outcome.status = function(&args, &outcome.error);
  return outcome;
}

// Runs Python's signal handlers during a long call, so that Ctrl-C stops it. It seldom takes the GIL, because
// another Python thread may hold that for milliseconds.
class SignalPoll {
 public:
  static int cancel(void* context) { return static_cast<SignalPoll*>(context)->interrupted(); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  bool interrupted() {
    if (raised_ || Clock::now() < next_) return raised_;
    py::gil_scoped_acquire held;
    next_ = Clock::now() + kInterval;
    return raised_ = PyErr_CheckSignals() != 0;
  }

  Clock::time_point next_ = Clock::now() + kInterval;
  bool raised_ = false;
};

// Runs the forward pass, or the backward pass if dout is given.
// On a GPU, `scratch(bytes)` returns the workspace as a torch tensor. The CPU port allocates its own.
template <class Scratch>
Outcome run(tilewise_attention_args& args, const Scratch& scratch) {
  static const Attribute data_ptr("data_ptr");
  SignalPoll poll;
  args.cancel = SignalPoll::cancel, args.cancel_context = &poll;
  py::object workspace;
  if (kOnGpu) {
    Outcome sizing;
    sizing.status = PORT(workspace_size)(&args, &args.workspace_size, &sizing.error);
    if (sizing.status != TILEWISE_OK) return sizing;
    if (args.workspace_size) {
      workspace = scratch(args.workspace_size);
      args.workspace = PyLong_AsVoidPtr(data_ptr.call(workspace).ptr());
    }
  }
  const Outcome outcome =
      call_without_gil(args.dout.dtype == TILEWISE_ABSENT ? PORT(attention) : PORT(attention_backward), args);
  if (PyErr_Occurred()) throw py::error_already_set();  // a signal handler raised it
  return outcome;
}

}  // namespace tilewise::python
