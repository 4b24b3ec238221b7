// Everything that the port asks of the processor and the operating system.
#pragma once

#include <cstdint>

namespace tilewise::cpu {

// An instruction set counts only if the operating system saves its registers too.
struct Features {
  bool avx2, avx512, avx512bf16, vbmi, amx, neon;
  bool intel;
};

const Features& features();

// Asks the kernel, once, to let this process use the AMX registers, unless TILEWISE_NO_AMX is set.
bool amx_permitted();

int available_cpus();

// A hint, inside a spinning loop, that the thread is waiting.
void relax();

// Sets the thread's floating-point control register for the lifetime of the object.
class FloatMode {
 public:
  static uint64_t current();
  static uint64_t standard();       // round to nearest, with no traps
  static uint64_t flush_to_zero();  // the same, with subnormals as zero

  explicit FloatMode(uint64_t mode);
  FloatMode(const FloatMode&) = delete;
  ~FloatMode();

 private:
  const uint64_t saved_;
};

}  // namespace tilewise::cpu
