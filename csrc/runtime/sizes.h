// Arithmetic on sizes and ranges.
#pragma once

#include <cstdint>

namespace seamline {

constexpr int64_t cache_line = 64;

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// A half-open range.
struct Range {
  int64_t start, stop;

  int64_t size() const { return stop - start; }
  bool contains(int64_t value) const { return start <= value && value < stop; }

  // Share number `index` of `parts` nearly equal ones.
  Range share(int64_t parts, int64_t index) const {
    return {start + size() * index / parts, start + size() * (index + 1) / parts};
  }
};

}  // namespace seamline
