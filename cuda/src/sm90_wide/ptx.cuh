// The instructions that only this family uses: gathering with cp.async, and work that two blocks share.
#pragma once

#include "common/tma_sm90.cuh"

namespace tilewise::cuda::sm90_wide {

// Starts to copy 16 bytes. If they are `absent`, it reads nothing and writes zeros.
TILEWISE_DEVICE void copy_async(uint32_t to, const char* from, bool absent) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"(int(absent))
               : "memory");
}

// The barrier's phase cannot end before the copies that this thread has started. This is not one of its arrivals.
TILEWISE_DEVICE void hold_for_copies(Barrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
}

TILEWISE_DEVICE void arrive_times(Barrier& barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(count) : "memory");
}

// Arrives at the same barrier in the other block of the pair.
TILEWISE_DEVICE void arrive_at_partner(Barrier& barrier, int count) {
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a], %2;}" ::"r"(
          shared_address(&barrier)),
      "r"(blockIdx.y ^ 1), "r"(count)
      : "memory");
}

// As tma_load, but the box lands in both blocks of the pair, and counts at the barrier of each.
TILEWISE_DEVICE void tma_load_to_pair(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed,
                                      CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;"
      :
      : "r"(to), "l"(&map), "r"(shared_address(&landed)), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch),
        "h"(uint16_t{3}), "l"(policy.bits)
      : "memory");
}

// Every thread of both blocks waits here, after which each block may use the barriers that the other has initialised.
TILEWISE_DEVICE void sync_pair() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

// These two are volatile so that ptxas keeps their order. Short of registers, it would put off a load until it is
// needed.
TILEWISE_DEVICE uint4 load_shared(uint32_t from) {
  uint4 x;
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

TILEWISE_DEVICE void store_shared(uint32_t to, uint4 x) {
  asm volatile("st.volatile.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

TILEWISE_DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

template <class T>
TILEWISE_DEVICE T* pointer_of_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(pointer), lane));
}

}  // namespace tilewise::cuda::sm90_wide
