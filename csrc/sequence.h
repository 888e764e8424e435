// One query row's way to its sequence's cached tokens. Whatever the tables say, it stays within the cache.
#pragma once

#include <algorithm>

#include "layout.h"
#include "op.h"

namespace seamline {

struct Context {
  Integers positions, first_page, pages;

  int64_t rows() const { return std::min(positions.size, first_page.size); }
};

class Sequence {
 public:
  Sequence(const Context& context, int64_t row, const Cache& cache)
      : pages_(context.pages),
        cache_(cache),
        first_page_(std::clamp<int64_t>(context.first_page[row], 0, pages_.size)),
        listed_(cache.pages ? (pages_.size - first_page_) * page_tokens : 0),
        tokens(std::clamp<int64_t>(context.positions[row] + int64_t{1}, 0, listed_)) {}

  // Only for a sequence that has tokens.
  int64_t page(int64_t position) const {
    const int64_t entry = first_page_ + std::clamp<int64_t>(position, 0, listed_ - 1) / page_tokens;
    return std::clamp<int64_t>(pages_[entry], 0, cache_.pages - 1);
  }

 private:
  const Integers& pages_;
  const Cache& cache_;
  int64_t first_page_, listed_;

 public:
  const int64_t tokens;  // up to the row's own
};

}  // namespace seamline
