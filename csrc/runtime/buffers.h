// Views of the static buffers that ops read and write.
//
// Shapes are checked when an op is bound. Counts, indices and slots change with every step, so ops check those as
// they run, and skip whatever would lie outside a buffer.
#pragma once

#include <algorithm>
#include <cstdint>

namespace seamline {

enum class Dtype : int32_t { uint8, int32, float32, float64, bfloat16, float16 };

constexpr int64_t item_bytes(Dtype dtype) {
  switch (dtype) {
    case Dtype::uint8: return 1;
    case Dtype::bfloat16:
    case Dtype::float16: return 2;
    case Dtype::float64: return 8;
    default: return 4;
  }
}

// A buffer [capacity, heads, width] whose first *count rows are live. Strides are in bytes.
struct Rows {
  char* data;
  const int32_t* count;
  Dtype dtype;
  int64_t capacity, heads, width;
  int64_t row_stride, head_stride;

  // *count, held within the buffer whatever memory says.
  int64_t live() const {
    if (*count < 0) return 0;
    return *count < capacity ? *count : capacity;
  }

  int64_t head_bytes() const { return width * item_bytes(dtype); }

  template <typename T>
  T* at(int64_t row, int64_t head = 0) const {
    return reinterpret_cast<T*>(data + row * row_stride + head * head_stride);
  }
};

// An int32 vector, perhaps strided, that an op reads or writes as it runs.
struct Integers {
  char* data = nullptr;
  int64_t size = 0, stride = 0;

  int32_t& operator[](int64_t index) const { return *reinterpret_cast<int32_t*>(data + index * stride); }
};

// The live rows of `first`, as far as the capacities of an op's other buffers reach.
template <typename... Capacities>
int64_t live_rows(const Rows& first, const Capacities&... capacities) {
  return std::min({first.live(), int64_t{capacities}...});
}

}  // namespace seamline
