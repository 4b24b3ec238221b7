// The warp that loads the tiles of a block.
#pragma once

#include "backward/sm90_wide/layout.cuh"

namespace tilewise::cuda::gradient::wide {

// The whole warp must call it.
template <class S>
TILEWISE_DEVICE void produce(const Arguments& a, Shared<S>& shared, typename S::Tiles walk) {
  const Side &own = S::kKeysOwn ? a.keys : a.queries, &stream = S::kKeysOwn ? a.queries : a.keys;
  const Problem& p = own.problem;
  const auto corner = [&](bool of_keys, int head, int slab) {
    const int row = of_keys ? walk.k_begin + walk.key : walk.q_begin + walk.query;
    return Corner{slab * kSlabColumns, row, head, p.cu_seqlens_q ? 0 : walk.batch};
  };

  in_one_lane([&] {
    for (int operand = 0; operand < S::kOwnOperands; ++operand) {
      for (int slab = 0; slab < slabs_of(operand == 0 ? p.d : p.dv); ++slab) {
        shared.own_landed.expect(sizeof(Slab));
        load_panels<kConsumers, kRows>(shared_address(&shared.own[operand][slab]),
                                       operand == 0 ? own.first : own.second,
                                       corner(S::kKeysOwn, walk.own_head / own.parts, slab), shared.own_landed);
      }
    }
    shared.own_landed.arrive();
  });

  Cursor<S::kStages> next;
  do {
    const int head = S::kKeysOwn ? walk.head : walk.head / static_cast<unsigned>(p.group);
    const auto load = [&](bool first) {
#pragma unroll 1
      for (int slab = 0; slab < slabs_of(first ? p.d : p.dv); ++slab, next.advance()) {
        Barrier& full = shared.ring.acquire(next);
        in_one_lane([&] {
          full.arrive_expecting(sizeof(Slab));
          load_panels<kConsumers, kRows>(shared_address(&shared.streamed[next.stage()]),
                                         first ? stream.first : stream.second, corner(!S::kKeysOwn, head, slab), full);
        });
      }
    };
    for (; uniform(walk.seek(p, a.ranges)); walk.advance()) load(!S::kFirst), load(S::kFirst);
  } while (uniform(walk.next_head(p)));
}

}  // namespace tilewise::cuda::gradient::wide
