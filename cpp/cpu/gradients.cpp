#include "cpu/gradients.h"

#include <initializer_list>

#include "cpu/elements.h"
#include "cpu/machine.h"

namespace tilewise::cpu {

float row_delta(const Problem& p, int64_t b, int64_t head, int64_t row) {
  const Line dout = line(p.dout, b, head, row), out = line(p.out, b, head, row);
  float delta = 0;
  for (int c = 0; c < p.dv; ++c) delta += dout.get(c) * out.get(c);
  return p.dlse ? delta - line(p.dlse, b, head, row).get() : delta;
}

// A sink is a key whose value is zero, so its dP is zero too.
void sinks_gradient(const Problem& p, const Normalisers& normalisers, int workers, Team& team) {
  if (!p.dsinks) return;
  team.for_each(p.q_heads, workers, [&](int64_t head, const Worker& worker) {
    const FloatMode mode(FloatMode::standard());  // subnormal terms add up
    const float sink = *p.sinks.at<float>(0, head);
    double sum = 0;
    for (int64_t b = 0; b < p.batch && sink != -kInfinity; ++b) {
      const Sequence s = p.sequence(b);
      for (int64_t row = s.q_begin; row < s.q_begin + s.queries; ++row) {
        worker.checkpoint();
        sum -= normalisers.sink_weight(b, head, row) * row_delta(p, b, head, row);
      }
    }
    *p.dsinks.at<float>(0, head) = static_cast<float>(sum);
  });
}

void clear_gradients(const tilewise_attention_args& args) {
  for (const tilewise_tensor& x : {args.dk, args.dv, args.dbias, args.dsinks}) {
    if (x.dtype == TILEWISE_ABSENT) continue;
    int64_t elements = 1;
    for (int axis = 0; axis < x.rank; ++axis) elements *= x.shape[axis];
    const Line all{static_cast<char*>(x.data), 1, static_cast<tilewise_dtype>(x.dtype)};
    const int64_t width = x.rank ? x.shape[x.rank - 1] : 1, step = x.rank ? x.strides[x.rank - 1] : 0;
    for (int64_t row = 0; row * width < elements; ++row) {
      int64_t start = 0;
      for (int64_t axis = x.rank - 2, rest = row; axis >= 0; rest /= x.shape[axis--]) {
        start += rest % x.shape[axis] * x.strides[axis];
      }
      for (int64_t column = 0; column < width; ++column) all.set(start + column * step, 0);
    }
  }
}

}  // namespace tilewise::cpu
