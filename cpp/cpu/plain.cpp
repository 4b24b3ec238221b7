// cpu:plain: tiled attention one scalar at a time, on merge_block. Read this before the SIMD kernels.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/dropout.h"
#include "cpu/elements.h"
#include "cpu/gradients.h"
#include "cpu/machine.h"
#include "cpu/merge.h"
#include "cpu/normalisers.h"
#include "cpu/paths.h"

namespace tilewise::cpu {
namespace {

constexpr int kTile = 16;  // queries, and keys

using Floats = std::vector<float>;

Floats read(const ScaledLine& from, int n) {
  Floats row(n);
  for (int c = 0; c < n; ++c) row[c] = from.get(c);
  return row;
}

// A gradient is that of the stored elements, so it takes on their scales.
void write(const Floats& from, float factor, const ScaledLine& to) {
  for (int c = 0; c < static_cast<int>(from.size()); ++c) to.stored.set(c, from[c] * factor * to.scale(c));
}

float dot(const Floats& a, const Floats& b) {
  float sum = 0;
  for (size_t c = 0; c < a.size(); ++c) sum += a[c] * b[c];
  return sum;
}

void add_multiple(float factor, const Floats& x, Floats& sum) {
  for (size_t c = 0; c < x.size(); ++c) sum[c] += factor * x[c];
}

Range tile_from(int64_t begin, int64_t end) { return {begin, std::min(begin + kTile, end)}; }

// As Team::for_each, but subnormal products are kept, because many of them make a normal sum.
template <class Body>
void run_tasks(Team& team, int64_t tasks, int workers, const Body& body) {
  team.for_each(tasks, workers, [&](int64_t task, const Worker& worker) {
    const FloatMode mode(FloatMode::standard());
    body(task, worker);
  });
}

struct Key {
  int64_t j;
  Floats k, v;
};

using KeyTile = std::vector<Key>;

// One query head of one sequence.
struct Head {
  const Problem& p;
  const int64_t b, h;
  const Sequence s = p.sequence(b);

  ScaledLine query_line(const View& view, const Scale& scale, int64_t i) const {
    return {view, scale, [&](const View& of) { return line(of, b, h, s.q_begin + i); }};
  }

  ScaledLine key_line(const View& view, const Scale& scale, int64_t j) const {
    return {view, scale, [&](const View& of) { return cpu::key_line(p, of, s, b, h / p.group, j); }};
  }

  // Those of these keys that any of these queries reaches. Under key_indices, `keys` are slots of the one query.
  KeyTile read_tile(Range rows, Range keys) const {
    KeyTile tile;
    for (int64_t n = keys.begin; n < keys.end; ++n) {
      const int64_t j = p.has_key_indices ? p.key_indices.index(b, h / p.group, s.q_begin + rows.begin, n) : n;
      int64_t i = rows.begin;
      while (i < rows.end && !p.reaches(s, b, i, j)) ++i;
      if (i == rows.end) continue;
      tile.push_back({j, read(key_line(p.k, p.k_scale, j), p.d), read(key_line(p.v, p.v_scale, j), p.dv)});
    }
    return tile;
  }

  // Calls visit(tile) for all the keys that these queries may see.
  template <class Visit>
  void for_each_tile(Range rows, const Worker& worker, const Visit& visit) const {
    const Range keys = p.has_key_indices ? Range{0, p.index_count} : p.keys_of_any(s, rows);
    for (int64_t j = keys.begin; j < keys.end; j += kTile) {
      worker.checkpoint();
      visit(read_tile(rows, tile_from(j, keys.end)));
    }
  }
};

struct Score {
  float value;      // -inf if the key is hidden
  float cap_slope;  // the derivative of the softcap
};

struct Query {
  const Head& head;
  const int64_t i;
  const Problem& p = head.p;
  const Floats q = read(head.query_line(p.q, p.q_scale, i), p.d);
  const Floats qv = p.qv ? read(head.query_line(p.qv, p.q_scale, i), p.dv) : Floats{};
  const Stream<uint32_t> stream = stream_of(p.dropout, head.b, head.h, i);

  Score score(const Key& key) const {
    const float term = p.reaches(head.s, head.b, i, key.j) ? term_of(p, head.s, head.b, head.h, i, key.j) : -kInfinity;
    if (term == -kInfinity) return {-kInfinity, 0};
    const float scaled = p.scale * (dot(q, key.k) + dot(qv, key.v));
    if (p.softcap == 0) return {scaled + term, 1};
    const float t = std::tanh(scaled / p.softcap);
    return {p.softcap * t + term, 1 - t * t};
  }

  // 1 if dropout keeps this key's weight, and else 0.
  float kept(const Key& key) const { return stream.keeps(static_cast<uint32_t>(key.j), p.dropout.threshold); }
};

void attend(const Head& head, Range rows, const Worker& worker) {
  const Problem& p = head.p;
  struct State {
    Query query;
    float m, total;
    Floats acc;
  };
  std::vector<State> states;
  for (int64_t i = rows.begin; i < rows.end; ++i) states.push_back({{head, i}, -kInfinity, 0, Floats(p.dv)});

  Floats scores(kTile), values(kTile * p.dv);
  head.for_each_tile(rows, worker, [&](const KeyTile& tile) {
    for (State& row : states) {
      for (size_t n = 0; n < tile.size(); ++n) {
        scores[n] = row.query.score(tile[n]).value;
        // A weight that is dropped still counts in the total, so it is its value that goes.
        float* value = &values[n * p.dv];
        row.query.kept(tile[n]) ? std::copy_n(tile[n].v.data(), p.dv, value) : std::fill_n(value, p.dv, 0.0f);
      }
      merge_block(scores.data(), values.data(), static_cast<int64_t>(tile.size()), p.dv, row.m, row.total,
                  row.acc.data());
    }
  });

  for (const State& row : states) {
    const double factor = finish_row(p, head.b, head.h, head.s.q_begin + row.query.i, row.m, row.total);
    write(row.acc, static_cast<float>(factor), head.query_line(p.out, kUnscaled, row.query.i));
  }
}

// Where the lse of a row is too coarse to give its weights, its scores are tallied again. See normalisers.h.
void settle_coarse_rows(const Head& head, Range rows, const Normalisers& normalisers, const Worker& worker) {
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    if (!normalisers.coarse(head.b, head.h, head.s.q_begin + i)) continue;
    const Query query{head, i};
    Tally tally = Tally::empty(1);
    head.for_each_tile({i, i + 1}, worker, [&](const KeyTile& tile) {
      for (const Key& key : tile) tally.add(query.score(key).value, 1, key.j);
    });
    normalisers.settle(head.b, head.h, head.s.q_begin + i, tally);
  }
}

// A query in the backward pass, which recomputes its weights from its lse.
struct BackwardQuery : Query {
  const Floats dout = read(head.query_line(p.dout, kUnscaled, i), p.dv);
  const float delta = row_delta(p, head.b, head.h, head.s.q_begin + i);
  const Normaliser normaliser;

  BackwardQuery(const Head& head, int64_t i, const Normalisers& normalisers)
      : Query{head, i}, normaliser(normalisers.of(head.b, head.h, head.s.q_begin + i)) {}

  // Calls visit(key, weight, dscore, dproduct) for each visible key of the tile. The weight is that after dropout,
  // `dscore` is the gradient of the finished score, and `dproduct` that of scale * q . k.
  template <class Visit>
  void for_each_visible(const KeyTile& tile, const Visit& visit) const {
    for (const Key& key : tile) {
      const auto [value, cap_slope] = score(key);
      if (value == -kInfinity) continue;
      const float weight = std::exp(std::min(value - normaliser.shift - normaliser.offset, 0.0f));
      const float gain = kept(key) * p.dropout.gain;
      const float dscore = weight * (gain * dot(dout, key.v) - delta);
      visit(key, weight * gain, dscore, dscore * cap_slope);
    }
  }
};

// Each gradient has a pass of its own, in which one task makes the whole of a sum. That fixes the order of its terms.
void query_gradients(const Head& head, Range rows, const Normalisers& normalisers, const Worker& worker) {
  const Problem& p = head.p;
  std::vector<BackwardQuery> queries;
  for (int64_t i = rows.begin; i < rows.end; ++i) queries.emplace_back(head, i, normalisers);
  std::vector<Floats> dq(queries.size(), Floats(p.d));
  head.for_each_tile(rows, worker, [&](const KeyTile& tile) {
    for (size_t n = 0; n < queries.size(); ++n) {
      queries[n].for_each_visible(
          tile, [&](const Key& key, float, float, float dproduct) { add_multiple(dproduct, key.k, dq[n]); });
    }
  });
  for (size_t n = 0; n < queries.size(); ++n) write(dq[n], p.scale, head.query_line(p.dq, p.q_scale, queries[n].i));
}

void key_gradients(const Head& first_of_group, Range slots, const Normalisers& normalisers, const Worker& worker) {
  const Problem& p = first_of_group.p;
  std::vector<Floats> dk(kTile, Floats(p.d)), dv(kTile, Floats(p.dv));
  const Range keys = tile_from(slots.begin, first_of_group.s.keys), rows = p.rows_of_any(first_of_group.s, keys);
  const KeyTile tile = first_of_group.read_tile(rows, keys);
  for (int64_t g = 0; g < p.group && !tile.empty(); ++g) {
    const Head head{p, first_of_group.b, first_of_group.h + g};
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      worker.checkpoint();
      const BackwardQuery query(head, i, normalisers);
      query.for_each_visible(tile, [&](const Key& key, float weight, float, float dproduct) {
        add_multiple(dproduct, query.q, dk[key.j - slots.begin]);
        add_multiple(weight, query.dout, dv[key.j - slots.begin]);
      });
    }
  }
  for (int64_t j = slots.begin; j < slots.end; ++j) {
    const bool exists = j < keys.end;  // the scale of any other may be NaN
    write(dk[j - slots.begin], p.scale, first_of_group.key_line(p.dk, exists ? p.k_scale : kUnscaled, j));
    write(dv[j - slots.begin], 1, first_of_group.key_line(p.dv_out, exists ? p.v_scale : kUnscaled, j));
  }
}

void bias_gradient(const Problem& p, const Normalisers& normalisers, int workers, Team& team) {
  const BiasAxis batches(p, 0, 1), heads(p, 1, 1), queries(p, 2, kTile), keys(p, 3, kTile);
  const int64_t tasks = batches.parts() * heads.parts() * queries.parts() * keys.parts();
  run_tasks(team, tasks, workers, [&](int64_t task, const Worker& worker) {
    const Range js = keys.take(task), is = queries.take(task), hs = heads.take(task), bs = batches.take(task);
    double sums[kTile][kTile] = {};
    for (int64_t b = bs.begin; b < bs.end; ++b) {
      for (int64_t h = hs.begin; h < hs.end; ++h) {
        const Head head{p, b, h};
        for (int64_t j = js.begin; j < std::min(js.end, head.s.keys); j += kTile) {
          const KeyTile tile = head.read_tile(is, tile_from(j, head.s.keys));
          for (int64_t i = is.begin; i < is.end; ++i) {
            worker.checkpoint();
            BackwardQuery(head, i, normalisers).for_each_visible(tile, [&](const Key& key, float, float dscore, float) {
              sums[queries.summed ? 0 : i - is.begin][keys.summed ? 0 : key.j - j] += dscore;
            });
          }
        }
      }
    }
    for (int64_t i = 0; i < (queries.summed ? 1 : is.end - is.begin); ++i) {
      const Line dbias = line(p.dbias, bs.begin, hs.begin, is.begin + i, js.begin);
      for (int64_t n = 0; n < (keys.summed ? 1 : js.end - js.begin); ++n) dbias.set(n, static_cast<float>(sums[i][n]));
    }
  });
}

// A task is one head. Under key_indices each query has keys of its own, and so is a tile by itself.
template <class Body>
void for_each_query_tile(const Problem& p, int64_t task, const Worker& worker, const Body& body) {
  const Head head{p, task / p.q_heads, task % p.q_heads};
  const int step = p.has_key_indices ? 1 : kTile;
  for (int64_t i = 0; i < head.s.queries; i += step) body(head, Range{i, std::min(i + step, head.s.queries)}, worker);
}

void forward(const Problem& p, int workers, Team& team, char*) {
  run_tasks(team, p.batch * p.q_heads, workers,
            [&](int64_t task, const Worker& worker) { for_each_query_tile(p, task, worker, attend); });
}

void forward_part(const Problem& p, int workers, int part, Team& team, char*) {
  run_tasks(team, ceil_div(p.batch * p.q_heads - part, workers), 1, [&](int64_t round, const Worker& worker) {
    for_each_query_tile(p, round * workers + part, worker, attend);
  });
}

void backward(const Problem& p, int workers, Team& team, char* scratch) {
  const Normalisers normalisers(p, reinterpret_cast<Normalisers::Slot*>(scratch));
  run_tasks(team, p.batch * p.q_heads, workers, [&](int64_t task, const Worker& worker) {
    for_each_query_tile(p, task, worker, [&](const Head& head, Range rows, const Worker&) {
      settle_coarse_rows(head, rows, normalisers, worker);
      query_gradients(head, rows, normalisers, worker);
    });
  });
  run_tasks(team, p.batch * p.kv_heads, workers, [&](int64_t task, const Worker& worker) {
    const Head head{p, task / p.kv_heads, task % p.kv_heads * p.group};
    const int64_t slots = head.s.k_rows;
    for (int64_t j = 0; j < slots; j += kTile) key_gradients(head, tile_from(j, slots), normalisers, worker);
  });
  if (p.dbias) bias_gradient(p, normalisers, workers, team);
  sinks_gradient(p, normalisers, workers, team);
}

size_t no_scratch(const Problem&, int) { return 0; }

size_t normaliser_bytes(const Problem& p, int) { return Normalisers::slots(p) * sizeof(Normalisers::Slot); }

}  // namespace

const Kernels kPlain = {{no_scratch, forward}, {normaliser_bytes, backward}, no_scratch, forward_part};

}  // namespace tilewise::cpu
