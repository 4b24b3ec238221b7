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

// Every thread of both blocks waits here for the others.
TILEWISE_DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

}  // namespace tilewise::cuda::sm90_wide
