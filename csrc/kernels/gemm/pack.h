// From a checkpoint's rows to panels. The destination starts as zeros, which is what its padding must hold.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/gemm/layout.h"
#include "kernels/simd/vector.h"
#include "runtime/pool.h"

ISA_BEGIN

// One block of weights, of one output in each lane.
using WeightBlock = std::span<const Vec>;

// The range of an integer format's codes.
struct CodeRange {
  float lowest, highest;

  INLINE Vec nearest(Vec weight, Vec inverse_scale) const {
    const Vec code = fma(weight, inverse_scale, splat(rounder)) - rounder;
    return code > lowest ? (code < highest ? code : splat(highest)) : splat(lowest);
  }
};

INLINE Vec inverse_of(Vec scale) { return Vec(magnitude_bits(scale)) > 0x1p-120f ? 1.0f / scale : Vec{}; }

// The bfloat16 scale that leaves the least squared error, among some that put the largest weight near the lowest
// code: there is one more of those below zero than above. Each is first refitted to the codes that it gives.
inline Vec best_scale(WeightBlock weights, CodeRange codes) {
  constexpr int candidates = 12;
  Vec extreme{};
  for (Vec weight : weights) extreme = magnitude_bits(weight) > magnitude_bits(extreme) ? weight : extreme;
  Vec best = round_to_bfloat16(extreme / codes.lowest);
  Vec min_error = splat(infinity);
  for (int candidate = 0; candidate < candidates; ++candidate) {
    const bool is_int4 = codes.highest < 8;
    const float extreme_code = codes.lowest + (is_int4 ? 0.2f * (candidate - 6) : 0.5f * candidate);
    const Vec inverse = inverse_of(round_to_bfloat16(extreme / extreme_code));
    Vec code_dot_weight{}, code_dot_code{};
    for (Vec weight : weights) {
      const Vec code = codes.nearest(weight, inverse);
      code_dot_weight = fma(code, weight, code_dot_weight);
      code_dot_code = fma(code, code, code_dot_code);
    }
    const Vec scale = round_to_bfloat16(code_dot_weight / code_dot_code);
    Vec error{};
    for (Vec weight : weights) {
      const Vec residual = fma(codes.nearest(weight, inverse), -scale, weight);
      error = fma(residual, residual, error);
    }
    best = error < min_error ? scale : best;
    min_error = error < min_error ? error : min_error;
  }
  return best;
}

// Packs up to `lanes` rows whose columns are neighbours in one panel.
inline void quantize_rows(const PackCall& call, const char* source, int64_t rows, char* panel, int64_t column) {
  const Packing& packing = call.packing;
  const bool is_int8 = packing.format == Format::int8;
  const CodeRange codes = is_int8 ? CodeRange{-128, 127} : CodeRange{-8, 7};
  const int64_t block = packing.block(), block_bytes = packing.block_bytes();
  const int64_t item = float_bytes(call.source_format);
  for (int64_t start = 0; start < packing.inputs; start += block, panel += block_bytes) {
    Vec weights[max_block] = {};
    const int64_t size = std::min(block, packing.inputs - start);
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = source + row * call.row_stride + start * item;
      for (int64_t i = 0; i < size; ++i) weights[i][row] = read_float(call.source_format, from + i * item);
    }
    const Vec scale = best_scale({weights, static_cast<size_t>(block)}, codes);
    const Vec inverse = inverse_of(scale);
    for (int64_t row = 0; row < rows; ++row) write(panel + 2 * (column + row), to_bfloat16(scale[row]));

    const int64_t depth = is_int8 ? 4 : 8;
    for (int64_t slice = 0; slice < block / depth; ++slice) {
      Words word{};
      for (int i = 0; i < depth; ++i) {
        const Words code = Words(__builtin_convertvector(codes.nearest(weights[slice * depth + i], inverse), Ints));
        if (is_int8) {
          word |= (code & 255) << (8 * i);
        } else {
          word |= (code + 8) << (8 * (i % 4) + (i & 4));
        }
      }
      store(reinterpret_cast<float*>(panel + block_scale_bytes + slice * code_slice_bytes) + column, Vec(word), rows);
    }
  }
}

// Moves whole slices of a format that does not change, an `Item` at a time.
template <typename Item>
void transpose_slices(const char* source, int64_t row_stride, int64_t rows, int64_t slices, char* columns) {
  for (int64_t slice = 0; slice < slices; ++slice) {
    for (int64_t row = 0; row < rows; ++row) {
      const Item item = read<Item>(source + row * row_stride + slice * sizeof(Item));
      write(columns + (slice * panel_columns + row) * sizeof(Item), item);
    }
  }
}

inline void copy_rows(const PackCall& call, const char* source, int64_t rows, char* panel, int64_t column) {
  const Format format = call.packing.format;
  const int64_t inputs = call.packing.inputs;
  int64_t moved = 0;
  if (format == call.source_format) {
    char* columns = panel + float_offset(format, panel_columns, 0, column);
    moved = format == Format::bfloat16 ? inputs / 2 * 2 : inputs;
    if (format == Format::float16) {
      transpose_slices<uint16_t>(source, call.row_stride, rows, moved, columns);
    } else {
      transpose_slices<uint32_t>(source, call.row_stride, rows, moved * float_bytes(format) / 4, columns);
    }
  }
  for (int64_t input = moved; input < inputs; ++input) {
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = source + row * call.row_stride + input * float_bytes(call.source_format);
      write_float(format, panel + float_offset(format, panel_columns, input, column + row),
                  read_float(call.source_format, from));
    }
  }
}

// An fp8 matrix takes its rows in two pieces. Their float32 scales come first.
inline void copy_fp8_scales(const PackCall& call, const char* source, int64_t rows, char* panel, int64_t column) {
  const int64_t blocks = call.packing.blocks(), block_bytes = call.packing.block_bytes();
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t row = 0; row < rows; ++row) {
      const float scale = read<float>(source + row * call.row_stride + 4 * block);
      write(panel + block * block_bytes + 4 * (column + row), scale * fp8_scale_factor);
    }
  }
}

// The code for NaN would be widened as a number, so it lives on in its block's scale.
inline void copy_fp8_codes(const PackCall& call, const char* source, int64_t rows, char* panel, int64_t column) {
  const Packing& packing = call.packing;
  for (int64_t start = 0; start < packing.inputs; start += packing.block()) {
    const int64_t size = std::min(packing.block(), packing.inputs - start);
    char* block = panel + start / packing.block() * packing.block_bytes();
    char* columns = block + fp8_scale_bytes + 2 * column;
    transpose_slices<uint16_t>(source + start, call.row_stride, rows, size / 2, columns);
    for (int64_t row = 0; row < rows; ++row) {
      const char* codes = source + row * call.row_stride + start;
      if (size % 2) columns[size / 2 * fp8_slice_bytes + 2 * row] = codes[size - 1];
      const bool has_nan = std::memchr(codes, 0x7f, size) || std::memchr(codes, 0xff, size);
      if (has_nan) write(block + 4 * (column + row), not_a_number);
    }
  }
}

inline auto packer_of(const PackCall& call) {
  if (call.packing.format == Format::fp8) return call.source_format == Format::fp8 ? copy_fp8_codes : copy_fp8_scales;
  return is_quantized(call.packing.format) ? quantize_rows : copy_rows;
}

inline void pack(const PackCall& call, Pool& pool) {
  const Packing& packing = call.packing;
  pool.for_each(ceil_div(call.rows, panel_columns), call.rows * packing.inputs, [&](int64_t item, char*) {
    const int64_t stop = std::min(call.rows, (item + 1) * panel_columns);
    int64_t row = item * panel_columns;
    while (row < stop) {
      const int64_t output = call.first_output + row;
      const int64_t column = packing.column_of(output);
      const int64_t rows = std::min({lanes - column % lanes, stop - row, packing.width() - output % packing.width()});
      char* panel = call.matrix + packing.panel_of(output) * packing.panel_bytes();
      packer_of(call)(call, call.source + row * call.row_stride, rows, panel, column);
      row += rows;
    }
  });
}

ISA_END
