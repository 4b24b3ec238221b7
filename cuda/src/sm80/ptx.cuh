// The instructions of compute capability 8.0 that the kernels use, one wrapper each.
#pragma once

#include "common/fragment.cuh"

namespace tilewise::cuda::sm80 {

// Whether other blocks will read the same bytes. If not, they are the first to leave L2, and push out nothing else.
enum class Reuse { kLikely, kNone };

// Starts to copy 16 bytes from global to shared memory. Without `present` it reads nothing and writes zeros.
template <Reuse kReuse>
TILEWISE_DEVICE void copy_async(uint32_t to, const void* from, bool present) {
  const int bytes = present ? 16 : 0;
  if constexpr (kReuse == Reuse::kLikely) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  } else {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(bytes), "l"(policy));
  }
}

// The same for 4 or 8 bytes.
template <int kBytes>
TILEWISE_DEVICE void copy_few_async(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(present ? kBytes : 0));
}

// Closes a group of this thread's copies.
TILEWISE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending groups of this thread. Other threads see the data after a barrier.
template <int kPending = 0>
TILEWISE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// c[16 x 8] += a[16 x k] b[k x 8], where k is 32 bytes of T. float is read as TF32, its low 13 bits ignored.
template <class T>
TILEWISE_DEVICE void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define TILEWISE_MMA(instruction)                                                    \
  asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    TILEWISE_MMA("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32");
  } else if constexpr (std::is_same_v<T, Half>) {
    TILEWISE_MMA("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    static_assert(kIs16Bit<T>);
    TILEWISE_MMA("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32");
  }
#undef TILEWISE_MMA
}

}  // namespace tilewise::cuda::sm80
