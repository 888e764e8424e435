// How weights lie in memory. It is the same for every instruction set.
//
// Weights, like cached keys and values, are right-hand operands: output columns lie side by side, as they will in a
// vector's lanes, and the summed axis runs down. One *slice* holds one input of each column, or in bfloat16 a pair of
// them, which is what dot instructions take and costs widening only a shift or a mask.
#pragma once

#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "kernels/activation.h"
#include "runtime/buffers.h"
#include "runtime/floats.h"
#include "runtime/sizes.h"

namespace seamline {

// Where an element lies in a float operand of `columns` columns, in bytes.
constexpr int64_t float_offset(Format format, int64_t columns, int64_t input, int64_t column) {
  if (format == Format::bfloat16) return (input / 2 * columns + column) * 4 + input % 2 * 2;
  return (input * columns + column) * float_bytes(format);
}

// A matrix is a run of panels, each holding all inputs of 32 columns. A gated panel has 16 gates, then their 16 ups.
//
// A quantised panel is a run of blocks: a bfloat16 scale for each column, then the codes, in slices of four bytes a
// column. Those are four int8 inputs, or eight int4 inputs plus 8, the first four in the low halves of the bytes.
constexpr int64_t panel_columns = 32, gated_columns = panel_columns / 2;
constexpr int64_t block_scale_bytes = 2 * panel_columns, code_slice_bytes = 4 * panel_columns;
constexpr int64_t max_block = 32;

// An fp8 panel is a run of blocks too: a float32 scale for each column, then the E4M3 codes, in slices of two bytes a
// column. The last block may be short. A code is widened as a float16 with its bits, which is 256 times too small, so
// the scales are kept that much larger.
constexpr int64_t fp8_scale_bytes = 4 * panel_columns, fp8_slice_bytes = 2 * panel_columns;
constexpr uint16_t fp8_in_float16 = 0xbf80;
constexpr float fp8_scale_factor = 256;

// The shape and format of one matrix, and where its parts lie.
struct Packing {
  Format format;
  int64_t outputs, inputs, grain;
  bool gated;
  int64_t fp8_block = 0;  // the inputs that share a scale: a multiple of 8

  int64_t width() const { return gated ? outputs / 2 : outputs; }
  int64_t panel_width() const { return gated ? gated_columns : panel_columns; }
  int64_t panels() const { return ceil_div(width(), panel_width()); }
  // The inputs that share a scale, in a quantised or fp8 matrix.
  int64_t block() const { return format == Format::fp8 ? fp8_block : std::gcd(grain, max_block); }
  int64_t blocks() const { return ceil_div(inputs, block()); }
  int64_t block_bytes() const {
    if (format == Format::fp8) return fp8_scale_bytes + block() / 2 * fp8_slice_bytes;
    const int64_t inputs_per_slice = format == Format::int8 ? 4 : 8;
    return block_scale_bytes + block() / inputs_per_slice * code_slice_bytes;
  }

  int64_t panel_bytes() const {
    if (is_quantized(format)) return blocks() * block_bytes();
    if (format == Format::fp8) return blocks() * fp8_scale_bytes + ceil_div(inputs, 2) * fp8_slice_bytes;
    const int64_t padded_inputs = round_up(inputs, format == Format::bfloat16 ? 2 : 1);
    return padded_inputs * panel_columns * float_bytes(format);
  }
  int64_t bytes() const { return panels() * panel_bytes(); }

  int64_t panel_of(int64_t output) const { return output % width() / panel_width(); }
  int64_t column_of(int64_t output) const {
    const int64_t half = output / width();  // 1 for a gated matrix's ups
    return half * gated_columns + output % width() % panel_width();
  }
};

// A stack of packed matrices, with what is applied to their outputs.
struct Matrix : Packing {
  const char* data;
  int64_t stack, stack_stride;
  const float *scale, *bias;  // or null
  Activation activation;
  bool rounds_inputs;  // bfloat16 dot instructions may serve

  const char* weights(int64_t slot) const { return data + slot * stack_stride; }
};

// One adapter's factors. Both are float32 or bfloat16, and have a matrix for each of the stack's that a call uses.
struct LoraWeights {
  Matrix lora_a, lora_b;
};

// A matrix's adapters, and which of them each row uses.
struct LoraTable {
  std::vector<std::optional<LoraWeights>> adapters;  // empty for one that leaves this matrix alone
  Integers ids;                                      // by row, counted from 1

  // Null if the row has no adapter, or an unknown one.
  const LoraWeights* of(int64_t row) const {
    if (row >= ids.size) return nullptr;
    const int64_t index = int64_t{ids[row]} - 1;
    if (index < 0 || index >= std::ssize(adapters) || !adapters[index]) return nullptr;
    return &*adapters[index];
  }
};

// Some of one matrix's rows, on their way from a checkpoint into its packing.
struct PackCall {
  Packing packing;
  char* matrix;
  int64_t first_output;
  const char* source;
  Format source_format;
  int64_t rows, row_stride;
};

}  // namespace seamline
