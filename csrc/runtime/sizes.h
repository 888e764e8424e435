// Arithmetic on sizes and ranges.
#pragma once

#include <algorithm>
#include <cstdint>

namespace seamline {

constexpr int64_t cache_line = 64;

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// So that no count of bytes overflows, and lets a small buffer pass for a huge one.
constexpr bool can_be_counted(int64_t rows, int64_t columns) {
  return static_cast<double>(std::max<int64_t>(rows, 1)) * std::max<int64_t>(columns, 1) <= 0x1p48;
}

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
