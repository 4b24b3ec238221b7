#include "cpu/paths.h"

#include <cstring>
#include <iterator>
#include <string>

#include "common/failure.h"
#include "cpu/machine.h"

// simd/kernels.cpp defines a target's kernels each time that it is compiled.
#define TILEWISE_DECLARE(target) \
  namespace target {             \
  extern const Kernels kKernels; \
  }

namespace tilewise::cpu {

TILEWISE_DECLARE(portable)
TILEWISE_DECLARE(avx2)
TILEWISE_DECLARE(avx512)
TILEWISE_DECLARE(avx512bf16)
TILEWISE_DECLARE(amx)
TILEWISE_DECLARE(neon)

namespace {

#ifdef __x86_64__
#define TILEWISE_ON_X86(target) &target::kKernels
#else
#define TILEWISE_ON_X86(target) nullptr
#endif
#ifdef __aarch64__
#define TILEWISE_ON_ARM(target) &target::kKernels
#else
#define TILEWISE_ON_ARM(target) nullptr
#endif

struct Path {
  const char* name;
  bool Features::* needs;  // null if any CPU will do
  const char* obstacle;
  const Kernels* kernels;
  const Kernels* bfloat16_kernels = nullptr;  // for bfloat16 inputs, if it has instructions for them
};

// From the slowest to the fastest.
constexpr Path kPaths[] = {
    {"cpu:plain", nullptr, nullptr, &kPlain},
    {"cpu:portable", nullptr, nullptr, &portable::kKernels},
    {"cpu:avx2", &Features::avx2, "needs an x86-64 CPU with AVX2, FMA and F16C", TILEWISE_ON_X86(avx2)},
    {"cpu:avx512", &Features::avx512, "needs an x86-64 CPU with AVX-512 F, DQ, BW and VL", TILEWISE_ON_X86(avx512)},
    {"cpu:avx512bf16", &Features::avx512bf16, "needs an x86-64 CPU with AVX-512 BF16", TILEWISE_ON_X86(avx512),
     TILEWISE_ON_X86(avx512bf16)},
    {"cpu:neon", &Features::neon, "needs a 64-bit Arm CPU", TILEWISE_ON_ARM(neon)},
};

bool runs_here(const Path& path) { return !path.needs || features().*path.needs; }

const Path& named_path(const char* name) {
  for (const Path& path : kPaths) {
    if (std::strcmp(name, path.name) != 0) continue;
    if (runs_here(path)) return path;
    throw Failure(TILEWISE_UNSUPPORTED, std::string(name) + " cannot run here: it " + path.obstacle);
  }
  std::string known = "cpu";
  for (const Path& path : kPaths) known += std::string(", ") + path.name;
  throw Failure(TILEWISE_INVALID_ARGUMENT, "path must be one of " + known + ", not '" + name + "'");
}

const Path& fastest_path() {
  const Path* path = std::end(kPaths) - 1;
  while (!runs_here(*path)) --path;
  return *path;
}

bool has_codes(const Problem& p) { return element_size(p.k.dtype) == 1; }

// The kernels for bfloat16 multiply the very bits that are stored, or else 8-bit codes, which are exact in bfloat16.
bool has_bfloat16_factors(const Problem& p) {
  if (p.q.dtype != TILEWISE_BFLOAT16 || p.q_scale || (p.dout && p.dout.dtype != TILEWISE_BFLOAT16)) return false;
  return has_codes(p) ? features().vbmi : p.k.dtype == TILEWISE_BFLOAT16 && !p.k_scale && !p.v_scale;
}

}  // namespace

const char* describe_path(int index, const char** obstacle) {
  if (index < 0 || index >= static_cast<int>(std::size(kPaths))) return nullptr;
  if (obstacle) *obstacle = runs_here(kPaths[index]) ? nullptr : kPaths[index].obstacle;
  return kPaths[index].name;
}

const Kernels& choose_kernels(const char* name, const Problem& p) {
  const bool named = name && std::strcmp(name, "cpu") != 0;
  const Path& path = named ? named_path(name) : fastest_path();
  if (!path.bfloat16_kernels || !has_bfloat16_factors(p)) return *path.kernels;
  if (const Kernels* tiles = TILEWISE_ON_X86(amx); amx_permitted()) return *tiles;
  // Without AMX, Intel's cores take longer over one bfloat16 dot product than over the two multiply-adds it replaces.
  return !named && features().intel ? *path.kernels : *path.bfloat16_kernels;
}

}  // namespace tilewise::cpu
