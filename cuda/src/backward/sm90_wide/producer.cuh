// The warp that loads the tiles of a block.
#pragma once

#include "backward/sm90_wide/layout.cuh"

namespace tilewise::cuda::gradient::wide {

// The whole warp must call it.
template <class S>
TILEWISE_DEVICE void produce(const Arguments& a, Shared<S>& shared, typename S::Tiles walk) {
  const Side &own = S::kKeysOwn ? a.keys : a.queries, &stream = S::kKeysOwn ? a.queries : a.keys;
  const Problem& p = own.problem;
  const auto corner = [&](bool of_keys, int head, int panel) {
    const int row = of_keys ? walk.k_begin + walk.key : walk.q_begin + walk.query;
    return Corner{panel * kPanelColumns, row, head, p.cu_seqlens_q ? 0 : walk.batch};
  };

  in_one_lane([&] {
    for (int operand = 0; operand < S::kOwnOperands; ++operand) {
      for (int panel = 0; panel < panels_of(operand == 0 ? p.d : p.dv); ++panel) {
        shared.own_landed.expect(kPanelBytes);
        tma_load(shared_address(shared.own[operand][panel]), operand == 0 ? own.first : own.second,
                 corner(S::kKeysOwn, walk.own_head / own.parts, panel), shared.own_landed);
      }
    }
    shared.own_landed.arrive();
  });

  Cursor<S::kStages> next;
  do {
    const int head = S::kKeysOwn ? walk.head : walk.head / static_cast<unsigned>(p.group);
    const auto load = [&](bool first) {
#pragma unroll 1
      for (int panel = 0; panel < panels_of(first ? p.d : p.dv); ++panel, next.advance()) {
        Barrier& full = shared.ring.acquire(next);
        in_one_lane([&] {
          full.arrive_expecting(kPanelBytes);
          tma_load(shared_address(shared.streamed[next.stage()]), first ? stream.first : stream.second,
                   corner(!S::kKeysOwn, head, panel), full);
        });
      }
    };
    for (; uniform(walk.seek(p, a.ranges)); walk.advance()) load(!S::kFirst), load(S::kFirst);
  } while (uniform(walk.next_head(p)));
}

}  // namespace tilewise::cuda::gradient::wide
