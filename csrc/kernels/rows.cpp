#include "kernels/rows.h"

#include <cstring>

namespace seamline {

void run(const Take& call, Pool& pool) {
  const Rows &x = call.x, &out = call.out;
  for_rows(pool, out.live(), out.heads * out.width, [&](int64_t row) {
    const int64_t source = call.sources.of(row);
    if (source < 0 || source >= x.capacity) return;
    for (int64_t head = 0; head < out.heads; ++head) {
      std::memmove(out.at<char>(row, head), x.at<char>(source, head), out.head_bytes());
    }
  });
}

void run(const Fill& call, Pool& pool) {
  const Rows& out = call.out;
  for_rows(pool, out.live(), out.heads * out.width, [&](int64_t row) {
    for (int64_t head = 0; head < out.heads; ++head) {
      if (!call.row) {
        std::memset(out.at<char>(row, head), 0, out.head_bytes());
      } else if (out.dtype == Dtype::float32) {
        std::copy_n(call.row, out.width, out.at<float>(row, head));
      } else {
        for (int64_t i = 0; i < out.width; ++i) out.at<double>(row, head)[i] = on_grid(call.row[i], call.limit);
      }
    }
  });
}

}  // namespace seamline
