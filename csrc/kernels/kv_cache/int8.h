// The arithmetic of an int8 cache, which kernels/int8_cache.py defines.
//
// Attention never undoes the rotation of a cached token. It rotates each query instead, and each weighted sum of
// values.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/gemm/operands.h"
#include "kernels/kv_cache/layout.h"
#include "kernels/simd/vector.h"

ISA_BEGIN

// The operand of the codes alone. Attention applies the scales to whole blocks of products.
struct Int8 : WithFloatInputs {
  static constexpr Format format = Format::int8;
  static constexpr int depth = 1, parts = 1, column_bytes = 1;
  INLINE static Words weights(const char* address, int) { return Words(to_floats(load_int8(address))); }
};

// The butterflies whose two ends lie in one vector.
template <int distance = 1>
INLINE Vec hadamard_in_lanes(Vec x, int64_t size) {
  if constexpr (distance < lanes) {
    if (distance < size) {
      constexpr auto order = std::make_integer_sequence<int, lanes>{};
      const Vec other = swap_lanes<distance>(x, order);
      const Ints is_second = (lane_numbers(order) & distance) != 0;
      return hadamard_in_lanes<2 * distance>(is_second ? other - x : x + other, size);
    }
  }
  return x;
}

// Multiplies each run of `size` floats by the Hadamard matrix of ones and minus ones. `out` may be `x`.
inline void hadamard(const float* x, int64_t width, int64_t size, float* out) {
  for (int64_t i = 0; i < width; i += lanes) store(out + i, hadamard_in_lanes(load(x + i, width - i), size), width - i);
  for (int64_t distance = lanes; distance < size; distance *= 2) {
    for (int64_t i = 0; i < width; i += lanes) {
      if (i & distance) continue;
      const Vec first = load(out + i), second = load(out + i + distance);
      store(out + i, first + second);
      store(out + i + distance, first - second);
    }
  }
}

// Rounds one block to codes that lie `stride` bytes apart, and returns the step between two codes. A block that is not
// finite gets zeros and a step that is not finite, whose products are NaN.
inline float round_block(const float* x, int64_t width, char* codes, int64_t stride) {
  constexpr float min_step = 0x1p-100f;
  Ints largest{};
  for (int64_t i = 0; i < width; i += lanes) largest = larger(largest, magnitude_bits(load(x + i, width - i)));
  const float exact_step = std::bit_cast<float>(reduce_lanes(largest, larger)[0]) * (1.0f / 127);
  const float step = exact_step < min_step ? min_step : exact_step;

  char packed[cache_block];
  for (int64_t i = 0; i < width; i += lanes) {
    const Vec steps = load(x + i, width - i) / step;
    const Vec rounded = (steps == steps ? steps : Vec{}) + rounder;
    store_int8(packed + i, Ints(rounded) - std::bit_cast<int32_t>(rounder));
  }
  for (int64_t i = 0; i < width; ++i) codes[i * stride] = packed[i];
  return step;
}

// Stores one token's key or value. `codes` and `scales` point at the token's first of each.
inline void store_as_int8(const float* x, int64_t width, int64_t rotation, char* codes, int64_t stride, char* scales) {
  float rotated[max_rotation];
  for (int64_t i = 0; i < width; i += cache_block) {
    if (i % max_rotation == 0) hadamard(x + i, std::min(max_rotation, width - i), rotation, rotated);
    const float* block = rotated + i % max_rotation;
    const float step = round_block(block, std::min(cache_block, width - i), codes + i * stride, stride);
    write(scales + i / cache_block * block_scales_bytes, step / rotation);
  }
}

ISA_END
