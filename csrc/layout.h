// How weights and cached keys and values lie in memory. It is the same for every instruction set.
//
// All three are right-hand operands: output columns lie side by side, as they will in a vector's lanes, and the
// summed axis runs down. One *step* down holds one input of each column, or in bfloat16 a pair of them, which is
// what dot instructions take and costs widening only a shift or a mask.
#pragma once

#include <cstdint>
#include <numeric>

#include "activation.h"
#include "arena.h"

namespace seamline {

enum class Format { float32, bfloat16, float16, int8, int4, fp8 };

constexpr bool is_quantized(Format format) { return format == Format::int8 || format == Format::int4; }
constexpr int64_t float_bytes(Format format) { return format == Format::float32 ? 4 : 2; }

// Where an element lies in a float operand of `columns` columns, in bytes.
constexpr int64_t float_offset(Format format, int64_t columns, int64_t input, int64_t column) {
  if (format == Format::bfloat16) return (input / 2 * columns + column) * 4 + input % 2 * 2;
  return (input * columns + column) * float_bytes(format);
}

// A matrix is a run of panels, each holding all inputs of 32 columns. A gated panel has 16 gates, then their 16 ups.
//
// A quantised panel is a run of blocks: a bfloat16 scale for each column, then the codes, in steps of four bytes a
// column. Those are four int8 inputs, or eight int4 inputs plus 8, the first four in the low halves of the bytes.
constexpr int64_t panel_columns = 32, gated_columns = panel_columns / 2;
constexpr int64_t block_scale_bytes = 2 * panel_columns, code_step_bytes = 4 * panel_columns;
constexpr int64_t largest_block = 32;

// An fp8 panel is a run of blocks too: a float32 scale for each column, then the E4M3 codes, in steps of two bytes a
// column. The last block may be short. A code is widened as a float16 with its bits, which is 256 times too small, so
// the scales are kept that much larger.
constexpr int64_t fp8_scale_bytes = 4 * panel_columns, fp8_step_bytes = 2 * panel_columns;
constexpr uint16_t fp8_in_float16 = 0xbf80;
constexpr float fp8_shortfall = 256;

struct Packing {
  Format format;
  int64_t outputs, inputs, grain;
  bool gated;
  int64_t fp8_block = 0;  // the inputs that share a scale: a multiple of 8

  int64_t width() const { return gated ? outputs / 2 : outputs; }
  int64_t panel_width() const { return gated ? gated_columns : panel_columns; }
  int64_t panels() const { return ceil_div(width(), panel_width()); }
  int64_t block() const { return format == Format::fp8 ? fp8_block : std::gcd(grain, largest_block); }
  int64_t blocks() const { return ceil_div(inputs, block()); }
  int64_t block_bytes() const {
    if (format == Format::fp8) return fp8_scale_bytes + block() / 2 * fp8_step_bytes;
    return block_scale_bytes + block() / (format == Format::int8 ? 4 : 8) * code_step_bytes;
  }

  int64_t panel_bytes() const {
    if (is_quantized(format)) return blocks() * block_bytes();
    if (format == Format::fp8) return blocks() * fp8_scale_bytes + ceil_div(inputs, 2) * fp8_step_bytes;
    return round_up(inputs, format == Format::bfloat16 ? 2 : 1) * panel_columns * float_bytes(format);
  }
  int64_t bytes() const { return panels() * panel_bytes(); }

  int64_t panel_of(int64_t output) const { return output % width() / panel_width(); }
  int64_t column_of(int64_t output) const {
    return output % width() % panel_width() + output / width() * gated_columns;
  }
};

struct Matrix : Packing {
  const char* data;
  int64_t stack, stack_stride;
  const float *scale, *bias;  // or null
  Activation activation;
  bool rounds_inputs;  // bfloat16 dot instructions may serve

  const char* weights(int64_t slot) const { return data + slot * stack_stride; }
};

constexpr int64_t page_tokens = 16;

// A page holds, for each head, its values (a column for each component) and then its keys (a column for each token).
// In that order a vector that overhangs the last value stays inside the page.
struct Paging {
  Format format;
  int64_t heads, key_width, value_width;
  bool values_in_keys;

  int64_t values_bytes() const { return values_in_keys ? 0 : page_tokens * value_width * float_bytes(format); }
  int64_t head_bytes() const { return values_bytes() + page_tokens * key_width * float_bytes(format); }
};

struct Cache : Paging {
  char* data;
  int64_t pages, page_stride;
  bool rounds_inputs;

  char* values(int64_t page, int64_t head) const { return data + page * page_stride + head * head_bytes(); }
  char* keys(int64_t page, int64_t head) const { return values(page, head) + values_bytes(); }
};

}  // namespace seamline
