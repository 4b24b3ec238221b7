#include "cpu/machine.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace tilewise::cpu {
namespace {

#if defined(__x86_64__)

constexpr uint64_t kStandard = 0x1f80, kFlushToZero = 0x9fc0;
uint64_t read_float_mode() { return _mm_getcsr(); }
void write_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void spin_hint() { _mm_pause(); }

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

Features detect() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const Leaf basic(1), extended(7);
  unsigned saved = 0;  // the register files that the operating system saves
  if (has(basic.ecx, bit_OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  constexpr unsigned kYmm = 0x6, kZmm = 0xe0, kTiles = 0x60000, kAmxTileAndBf16 = 1u << 24 | 1u << 22;

  Features f{};
  f.intel = Leaf(0).ebx == signature_INTEL_ebx;
  f.avx2 = has(saved, kYmm) && has(basic.ecx, bit_FMA | bit_F16C) && has(extended.ebx, bit_AVX2);
  f.avx512 = f.avx2 && has(saved, kZmm) && has(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  f.avx512bf16 = f.avx512 && has(Leaf(7, 1).eax, bit_AVX512BF16);
  f.vbmi = f.avx512 && has(extended.ecx, bit_AVX512VBMI);
  f.amx = f.avx512bf16 && has(saved, kTiles) && has(extended.edx, kAmxTileAndBf16);
  return f;
}

#elif defined(__aarch64__)

constexpr uint64_t kStandard = 0, kFlushToZero = 1 << 24;
uint64_t read_float_mode() {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
void spin_hint() { __asm__ volatile("yield"); }

Features detect() {
  Features f{};
  f.neon = true;
  return f;
}

#else

constexpr uint64_t kStandard = 0, kFlushToZero = 0;
uint64_t read_float_mode() { return 0; }
void write_float_mode(uint64_t) {}
void spin_hint() {}
Features detect() { return {}; }

#endif

}  // namespace

const Features& features() {
  static const Features detected = detect();
  return detected;
}

bool amx_permitted() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool permitted =
      features().amx && !std::getenv("TILEWISE_NO_AMX") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return permitted;
#else
  return false;
#endif
}

int available_cpus() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

void relax() { spin_hint(); }

uint64_t FloatMode::current() { return read_float_mode(); }
uint64_t FloatMode::standard() { return kStandard; }
uint64_t FloatMode::flush_to_zero() { return kFlushToZero; }
FloatMode::FloatMode(uint64_t mode) : saved_(read_float_mode()) { write_float_mode(mode); }
FloatMode::~FloatMode() { write_float_mode(saved_); }

}  // namespace tilewise::cpu
