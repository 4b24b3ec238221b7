// Fetches the rows that are needed next, a little at a time between pieces of arithmetic.
// Asked for all at once, they would stall the core for as long as reading them does.
#pragma once

#include "cpu/simd/matrix.h"

namespace tilewise::cpu::TILEWISE_TARGET {

// Asks for a line in the second-level cache. GCC would drop every call of a function that did nothing but prefetch.
TILEWISE_INLINE void prefetch(const char* address) {
  __builtin_prefetch(address, 0, 2);
  __asm__ volatile("");
}

// Brings whole rows into the second-level cache, for a product that will take a while.
class Prefetcher {
 public:
  void clear() { count_ = next_ = pace_ = 0, lines_ = 0; }

  // It is only a hint, so rows that are scattered or too many are left out.
  void add(const Lines& rows, int width) {
    if (rows.first.stride != 1 || rows.count == 0) return;
    const int64_t bytes = width * element_size(rows.first.dtype);
    const uintptr_t begin = reinterpret_cast<uintptr_t>(rows.first.data), offset = begin % kCacheLine;
    if (rows.step != bytes && rows.step != 0) {
      const int64_t most_offset = rows.step % kCacheLine == 0 ? offset : kCacheLine - 1;
      return add({begin, rows.step, rows.count, static_cast<int>(ceil_div(most_offset + bytes, kCacheLine))});
    }
    // One long row is cut into short ones.
    const int lines = static_cast<int>(ceil_div(offset + bytes * (rows.step ? rows.count : 1), kCacheLine));
    const int whole = lines / kLeastPace, rest = lines % kLeastPace;
    if (whole > 0) add({begin, kLeastPace * kCacheLine, whole, kLeastPace});
    if (rest > 0) add({begin + (lines - rest) * uintptr_t{kCacheLine}, 0, 1, rest});
  }

  // Takes over what `other` would fetch in this many steps.
  void relieve(Prefetcher& other, int steps) {
    for (int left = other.pace_ * steps; left > 0 && other.next_ < other.count_;) {
      Span& span = other.spans_[other.next_];
      const int rows = min(span.rows, ceil_div(left, span.lines));
      add({span.at, span.step, rows, span.lines});
      span.at += rows * span.step, left -= rows * span.lines;
      other.next_ += (span.rows -= rows) == 0;
    }
  }

  // Sets out to fetch what was added within this many steps.
  void spread(int steps) { pace_ = static_cast<int>(clamp<int64_t>(ceil_div(lines_, steps), kLeastPace, kMostPace)); }

  TILEWISE_INLINE void step() {
    if (next_ < count_) fetch();
  }

 private:
  static constexpr int kCapacity = 512, kLeastPace = 4, kMostPace = 24;

  // Rows of so many lines each, `step` bytes apart.
  struct Span {
    uintptr_t at;
    int64_t step;
    int rows, lines;
  };

  void add(Span span) {
    if (count_ == kCapacity) return;
    spans_[count_++] = span;
    lines_ += int64_t{span.rows} * span.lines;
  }

  // Inlined, it would take registers from every block of a product.
  __attribute__((noinline)) void fetch() {
    for (int left = pace_; left > 0 && next_ < count_;) {
      Span& span = spans_[next_];
      const int lines = span.lines;
      uintptr_t at = span.at;
      int rows = span.rows;
      do {
        const char* row = reinterpret_cast<const char*>(at);
        if (__builtin_expect(lines == kLeastPace, 1)) {
          TILEWISE_UNROLL for (int i = 0; i < kLeastPace; ++i) prefetch(row + i * kCacheLine);
        } else {
          for (int i = 0; i < lines; ++i) prefetch(row + i * kCacheLine);
        }
        at += span.step, left -= lines;
      } while (--rows > 0 && left > 0);
      span.at = at, span.rows = rows;
      if (rows == 0) ++next_;
    }
  }

  Span spans_[kCapacity];
  int count_ = 0, next_ = 0, pace_ = 0;
  int64_t lines_ = 0;
};

// Keeps pace with a loop that streams through memory. It goes through some rows in the order of their addresses,
// which the hardware's own prefetcher follows best, and then starts over. Their count is a power of two.
class Lookahead {
 public:
  Lookahead(const char* const* rows, int count, int64_t row_bytes)
      : rows_(rows), last_(count - 1), row_bytes_(row_bytes) {
    const uintptr_t distance = reinterpret_cast<uintptr_t>(rows[last_]) - reinterpret_cast<uintptr_t>(rows[0]);
    if (distance == static_cast<uintptr_t>(last_ * row_bytes)) last_ = 0, row_bytes_ *= count;  // they are one long row
  }

  template <int kBytes>
  TILEWISE_INLINE void advance() {
    constexpr int kPiece = min(kBytes, 4 * kCacheLine);
    TILEWISE_UNROLL for (int done = 0; done < kBytes; done += kPiece) {
      TILEWISE_UNROLL for (int i = 0; i < kPiece; i += kCacheLine) __builtin_prefetch(row_ + offset_ + i);
      if (__builtin_expect((offset_ += kPiece) >= row_bytes_, 0)) offset_ = 0, row_ = rows_[++index_ & last_];
    }
  }

 private:
  const char* const* rows_;
  const char* row_ = rows_[0];
  unsigned index_ = 0, last_;
  int64_t row_bytes_, offset_ = 0;
};

}  // namespace tilewise::cpu::TILEWISE_TARGET
