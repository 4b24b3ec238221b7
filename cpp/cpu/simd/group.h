// The rows that read one KV head, and the keys that they may see. tiling.h explains the terms.
#pragma once

#include "cpu/dropout.h"
#include "cpu/simd/prefetch.h"

namespace tilewise::cpu::TILEWISE_TARGET {

constexpr int kPanelRows = 64;
constexpr int kMostGrain = 32;  // no arithmetic pads a panel to a larger multiple

inline bool empty(Range range) { return range.end <= range.begin; }
inline int64_t size(Range range) { return max<int64_t>(range.end - range.begin, 0); }
inline Range overlap(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

// The least range that holds both.
inline Range hull(Range a, Range b) {
  return empty(b) ? a : empty(a) ? b : Range{min(a.begin, b.begin), max(a.end, b.end)};
}

// Part `index` of `whole`, which is cut every `step` positions.
inline Range part_of(Range whole, int64_t index, int64_t step) {
  return overlap(whole, {whole.begin + index * step, whole.begin + (index + 1) * step});
}

// The key ranges of several queries in brief, so that a tile is judged without looking at each query's.
struct Reach {
  int count;
  Range some[kMaxKeyRanges];   // holds that range of each query, as far as it is inside the band
  Range every[kMaxKeyRanges];  // lies within that range of each query

  // Leaves out the keys at either end that no query sees.
  Range trim(Range keys) const {
    Range seen{keys.end, keys.end};
    for (int r = 0; r < count; ++r) seen = hull(seen, overlap(keys, some[r]));
    return seen;
  }

  bool covers(Range keys) const {
    for (int r = 0; r < count; ++r) {
      if (every[r].begin <= keys.begin && keys.end <= every[r].end) return true;
    }
    return false;
  }
};

struct Panel {
  int rows;
  Range heads, queries;      // all that its rows belong to
  int64_t head[kPanelRows];  // of each row
  int32_t step[kPanelRows];  // its query is queries.begin + step
  Reach reach;

  int64_t query(int row) const { return queries.begin + step[row]; }
};

// Under key_indices a group has one query, and a list of the keys that it reaches. Wherever the kernels then speak of
// key j, they mean entry j of that list.
struct Group {
  const Problem& p;
  const int64_t b, kv_head;
  const Sequence s = p.sequence(b);
  const Range queries{0, s.queries};
  const int64_t* const list = nullptr;
  const int64_t list_size = 0;

  int64_t rows() const { return size(queries) * p.group; }
  Group sibling(int64_t heads_on) const { return {p, b, kv_head + heads_on, s, queries, list, list_size}; }

  // This group with the keys that these slots of key_indices name, which it writes to `memory`.
  Group listing(Range slots, int64_t* memory) const {
    int64_t count = 0;
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      memory[count] = p.key_indices.index(b, kv_head, s.q_begin + queries.begin, slot);
      count += p.reaches(s, b, queries.begin, memory[count]);
    }
    return {p, b, kv_head, s, queries, memory, count};
  }

  // Where key j stands in its sequence. For the padding of a tile it is anything.
  int64_t position(int64_t j) const { return list && j < list_size ? list[j] : j; }

  // As in Problem.
  Range keys_of_any(Range rows) const { return list ? Range{0, list_size} : p.keys_of_any(s, rows); }
  Range keys_of_all(Range rows) const { return list ? Range{0, list_size} : p.keys_of_all(s, rows); }

  // Rows run through the heads first, which keeps a panel's queries close together and its band narrow. Under a block
  // mask each head has blocks of its own to skip, so there a panel keeps to one head while enough queries are left.
  void fill_panel(int64_t index, int height, Panel& panel) const {
    const Range heads{kv_head * p.group, (kv_head + 1) * p.group};
    if (p.block_mask && index / p.group < size(queries) / height) {
      const int64_t head = heads.begin + index % p.group;
      return fill_panel({head, head + 1}, {0, height}, queries.begin + index / p.group * height, panel);
    }
    fill_panel(heads, part_of({0, rows()}, index, height), queries.begin, panel);
  }

  // With these rows, counted through the heads and then through the queries from `first_query` on.
  void fill_panel(Range heads, Range rows, int64_t first_query, Panel& panel) const {
    const int64_t count = size(heads);
    panel.rows = static_cast<int>(size(rows));
    panel.heads = heads;
    panel.queries = {first_query + rows.begin / count, first_query + ceil_div(rows.end, count)};
    int64_t head = heads.begin + rows.begin % count;
    for (int row = 0, step = 0, n = panel.rows; row < n; ++row) {
      panel.head[row] = head;
      panel.step[row] = step;
      if (++head < heads.end) continue;
      head = heads.begin;
      ++step;
    }
    find_reach(panel.queries, panel.reach);
  }

  Line query_line(const View& view, const Panel& panel, int row) const {
    return line(view, b, panel.head[row], s.q_begin + panel.query(row));
  }

  Line query_scales(const Scale& scale, const Panel& panel, int row) const {
    return scale.runs ? query_line(scale.runs, panel, row) : number_line(scale);
  }

  // Calls visit(row, rows apart, lines) for each head of a panel, in a tensor that is laid out as q.
  template <class Visit>
  TILEWISE_INLINE void for_each_head(const View& view, const Panel& panel, int64_t column, const Visit& visit) const {
    const int apart = static_cast<int>(min<int64_t>(size(panel.heads), panel.rows));
    const int64_t step = view.stride[2] * element_size(view.dtype);
    for (int row = 0; row < apart; ++row) {
      const Line first = line(view, b, panel.head[row], s.q_begin + panel.query(row), column);
      visit(row, apart, Lines{first, step, ceil_div(panel.rows - row, apart)});
    }
  }

  // The address of each of those rows. The first stands in for the lanes that are left over.
  TILEWISE_INLINE void list_rows(const View& view, const Panel& panel, int64_t column,
                                 const char* (&rows)[kPanelRows]) const {
    for_each_head(view, panel, column, [&](int first, int apart, const Lines from) {
      for (int i = 0; i < from.count; ++i) rows[first + i * apart] = from[i].data;
    });
    for (int row = panel.rows; row % kMostGrain != 0; ++row) rows[row] = rows[0];
  }

  // Calls visit(n, lines) for evenly spaced keys from number n of `keys` on, in a tensor that is laid out as k.
  template <class Visit>
  TILEWISE_INLINE void for_each_span(const View& view, Range keys, const Visit& visit) const {
    const int64_t step = view.stride[2] * element_size(view.dtype);
    for (int64_t j = keys.begin, run; j < keys.end; j += run) {
      run = list ? 1 : p.page_table ? min(keys.end - j, p.page_size - j % p.page_size) : keys.end - j;
      const Line first = key_line(p, view, s, b, kv_head, position(j));
      visit(static_cast<int>(j - keys.begin), Lines{first, step, static_cast<int>(run)});
    }
  }

  // The same for the scales of the keys.
  template <class Visit>
  TILEWISE_INLINE void for_each_span(const Scale& scale, Range keys, const Visit& visit) const {
    if (scale.runs) return for_each_span(scale.runs, keys, visit);
    visit(0, Lines{number_line(scale), 0, static_cast<int>(size(keys))});
  }

  // Calls visit(n, line) for key number n of `keys`, in a tensor or in its scales.
  template <class Tensor, class Visit>
  TILEWISE_INLINE void for_each_key(const Tensor& tensor, Range keys, const Visit& visit) const {
    for_each_span(tensor, keys, [&](int first, const Lines lines) {
      for (int i = 0; i < lines.count; ++i) visit(first + i, lines[i]);
    });
  }

  void prefetch_keys(Range keys, Prefetcher& prefetcher) const {
    for_each_span(p.k, keys, [&](int, const Lines& lines) { prefetcher.add(lines, p.d); });
    for_each_span(p.v, keys, [&](int, const Lines& lines) { prefetcher.add(lines, p.dv); });
  }

  // The queries that these rows belong to, in a tensor that is laid out as q. Too many would push out what is in use.
  void prefetch_rows(const View& view, int width, Range rows, Prefetcher& prefetcher) const {
    constexpr int64_t kMostBytes = 64 << 10;
    const int64_t bytes = element_size(view.dtype), first = s.q_begin + queries.begin + rows.begin / p.group;
    const int count = static_cast<int>(min(size(rows), kMostBytes / (width * bytes)) / p.group);
    for (int64_t head = kv_head * p.group; count > 0 && head < (kv_head + 1) * p.group; ++head) {
      prefetcher.add({line(view, b, head, first), view.stride[2] * bytes, count}, width);
    }
  }

 private:
  void find_reach(Range rows, Reach& reach) const {
    const int ranges = list ? 0 : p.range_count;  // a list holds only keys inside the ranges
    reach.count = max(ranges, 1);
    reach.some[0] = keys_of_any(rows);
    reach.every[0] = {0, kFar};
    for (int r = 0; r < ranges; ++r) {
      Range some{0, 0}, every{0, kFar};
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const Range range = p.key_range(s, b, i, r);
        some = hull(some, overlap(range, p.keys_of_any(s, {i, i + 1})));
        every = overlap(every, range);
      }
      reach.some[r] = some;
      reach.every[r] = every;
    }
  }
};

// The dropout streams of a panel's rows.
class Streams {
 public:
  void start(const Group& group, const Panel& panel) {
    for (int row = 0; row < kPanelRows && group.p.dropout.active; ++row) {
      const Stream<uint32_t> stream = row < panel.rows
                                          ? stream_of(group.p.dropout, group.b, panel.head[row], panel.query(row))
                                          : Stream<uint32_t>{};
      a_[row] = stream.a;
      b_[row] = stream.b;
    }
  }

  Stream<uint32_t> of_row(int row) const { return {a_[row], b_[row]}; }
  Stream<Bits> of_lanes(int lane) const { return {Bits(load(a_ + lane)), Bits(load(b_ + lane))}; }

 private:
  uint32_t a_[kPanelRows], b_[kPanelRows];
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
