// An *operand* is what the tiles need to know of one format: how to prepare a row of inputs, load weights, and multiply
// the two.
#pragma once

#include <algorithm>

#include "kernels/gemm/layout.h"
#include "kernels/simd/vector.h"

ISA_BEGIN

// Prepared rows of 32-bit words. Each row is cut into lines of 16 words, and the same line of all rows lies together,
// so that a tile finds any of its rows at a constant offset.
struct PreparedInputs {
  static constexpr int64_t line_words = 16;
  uint32_t* words;
  int64_t rows;

  static int64_t size(int64_t rows, int64_t lines) { return rows * lines * line_words; }

  PreparedInputs from_row(int64_t row) const { return {words + row * line_words, rows}; }
  uint32_t* line(uint64_t index) const { return words + index * rows * line_words; }
  uint32_t* word(uint64_t index) const { return line(index / line_words) + index % line_words; }
};

// A float format has `depth` inputs in a slice, which it multiplies in `parts` passes of one input word each.
struct WithFloatInputs {
  static constexpr bool quantized = false, rounds_inputs = false;

  static int64_t lines(int64_t inputs) { return ceil_div(inputs, PreparedInputs::line_words); }

  INLINE static void prepare(const float* x, int64_t inputs, PreparedInputs row) {
    for (int64_t i = 0; i < round_up(inputs, 2); i += lanes) store(row.word(i), load(x + i, inputs - i));
  }
  INLINE static Vec multiply_add(Words w, uint32_t x, Vec sum) { return fma(Vec(w), Vec(splat_word(x)), sum); }
};

struct Float32 : WithFloatInputs {
  static constexpr Format format = Format::float32;
  static constexpr int depth = 1, parts = 1, column_bytes = 4;
  INLINE static Words weights(const char* address, int) { return load<Words>(address); }
};

struct Float16 : WithFloatInputs {
  static constexpr Format format = Format::float16;
  static constexpr int depth = 1, parts = 1, column_bytes = 2;
  INLINE static Words weights(const char* address, int) { return Words(load_float16(address)); }
};

struct Bfloat16 : WithFloatInputs {
  static constexpr Format format = Format::bfloat16;
  static constexpr int depth = 2, parts = 2, column_bytes = 4;
  INLINE static Words weights(const char* address, int part) {
    return part == 0 ? load<Words>(address) << 16 : load_high_halves(address);
  }
};

#ifdef SEAMLINE_DOT_PAIRS
// Rounds the inputs to bfloat16 too, for twice the products an instruction.
struct Bfloat16Dot {
  static constexpr bool quantized = false, rounds_inputs = true;
  static constexpr Format format = Format::bfloat16;
  static constexpr int depth = 2, parts = 1, column_bytes = 4;

  static int64_t lines(int64_t inputs) { return ceil_div(inputs, 2 * PreparedInputs::line_words); }

  INLINE static void prepare(const float* x, int64_t inputs, PreparedInputs row) {
    for (int64_t i = 0; i < inputs; i += 2 * lanes) {
      store(row.word(i / 2), round_to_pairs(load(x + i, inputs - i), load(x + i + lanes, inputs - i - lanes)));
    }
  }
  INLINE static Words weights(const char* address, int) { return load<Words>(address); }
  INLINE static Vec multiply_add(Words w, uint32_t x, Vec sum) { return dot_pairs(sum, w, splat_word(x)); }
};
#else
using Bfloat16Dot = Bfloat16;
#endif

// Each weight is its code times its scale, in float32. So the bits are those of the same weights held as float32, and
// do not depend on where blocks begin.
struct Fp8 : WithFloatInputs {
  static constexpr Format format = Format::fp8;
  static constexpr int depth = 2, parts = 2, column_bytes = 2;

  struct Scaled {
    const char* codes;
    Vec scales;
  };

  // Starting a byte early brings a pair's first code to the top. There are always scales before the codes.
  INLINE static Words weights(Scaled columns, int part) {
    using Shorts = int16_t __attribute__((vector_size(2 * lanes)));
    const Shorts halves = (load<Shorts>(columns.codes + part - 1) >> 1) & int16_t(fp8_in_float16);
    return Words(load_float16(reinterpret_cast<const char*>(&halves)) * columns.scales);
  }
};

// A quantised format rounds its inputs to int8. Inputs have outliers, which cost their neighbours precision, so they
// get a scale for each half of the largest block. A block takes one line: its codes, its scales, and the sums that
// cancel the offset in the weights. Integer sums are exact, so every instruction set agrees on them.
template <int offset>
struct WithByteInputs {
  static constexpr bool quantized = true;
  static constexpr int64_t half_block = max_block / 2;
  static constexpr int scale_word = max_block / 4, correction_word = scale_word + 2;

  static void prepare(const float* x, int64_t inputs, int64_t block, PreparedInputs row) {
    for (int64_t start = 0, index = 0; start < inputs; start += block, ++index) {
      const int64_t size = std::min(block, inputs - start);
      for (int half = 0; half * half_block < block; ++half)
        prepare_half(x + start + half * half_block, size - half * half_block, row.line(index), half);
    }
  }

  INLINE static void prepare_half(const float* x, int64_t left, uint32_t* line, int half) {
    using Bytes = int8_t __attribute__((vector_size(lanes)));
    constexpr int vectors = half_block / lanes;
    Vec values[vectors];
    Ints largest_bits{}, sum{};
    UNROLLED for (int v = 0; v < vectors; ++v) {
      values[v] = load(x + v * lanes, left - v * lanes);
      largest_bits = larger(largest_bits, magnitude_bits(values[v]));
    }
    const float largest = Vec(reduce_lanes(largest_bits, larger))[0];  // a NaN among the inputs lives on in the scale
    const float inverse = largest > 0x1p-120f ? 127 / largest : 0;
    UNROLLED for (int v = 0; v < vectors; ++v) {
      const Words rounded = Words(fma(values[v], splat(inverse), splat(rounder)));
      const Ints codes = Ints(rounded << 24) >> 24;  // the low byte, with its sign
      store(line + (half * half_block + v * lanes) / 4, __builtin_convertvector(codes, Bytes));
      sum += codes;
    }
    write(line + scale_word + half, largest * (1.0f / 127));
    write(line + correction_word + half, -offset * reduce_lanes(sum, Plus{})[0]);
  }
};

// `codes` loads the weights that meet one word of inputs: the first or second of a group of eight.
struct Int8 : WithByteInputs<byte_offset> {
  static constexpr int group_bytes = 2 * code_slice_bytes;
  INLINE static Words codes(const char* address, int word) { return load<Words>(address + word * code_slice_bytes); }
  INLINE static Ints multiply_add(Words w, uint32_t x, Ints sum) { return dot_bytes(sum, w, splat_word(x)); }
};

struct Int4 : WithByteInputs<8> {
  static constexpr int group_bytes = code_slice_bytes;
  INLINE static Words codes(const char* address, int word) { return (load<Words>(address) >> (4 * word)) & 0x0f0f0f0f; }
  INLINE static Ints multiply_add(Words w, uint32_t x, Ints sum) { return dot_nibbles(sum, w, splat_word(x)); }
};

// These two call body(Operand{}) with the operand of a format that is known only at run time.
template <typename Body>
void with_float_operand(Format format, bool rounds_inputs, const Body& body) {
  if (format == Format::float32) return body(Float32{});
  if (format == Format::float16) return body(Float16{});
  if (rounds_inputs) return body(Bfloat16Dot{});
  body(Bfloat16{});
}

template <typename Body>
void with_operand(const Matrix& matrix, const Body& body) {
  if (matrix.format == Format::int8) return body(Int8{});
  if (matrix.format == Format::int4) return body(Int4{});
  if (matrix.format == Format::fp8) return body(Fp8{});
  with_float_operand(matrix.format, matrix.rounds_inputs, body);
}

ISA_END
