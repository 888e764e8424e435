// Rounds floats to integer codes, under the scales that leave the least squared error.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/gemm/layout.h"
#include "kernels/simd/vector.h"
#include "runtime/pool.h"

ISA_BEGIN

// One block of weights, of one output in each lane.
using WeightBlock = std::span<const Vec>;

// The values that codes stand for. The lowest is the furthest from zero.
struct EvenLevels {
  static constexpr int candidates = 12;
  float lowest;

  INLINE Vec nearest(Vec x) const {
    const Vec value = (x + rounder) - rounder, highest = splat(-lowest - 1);
    return value > lowest ? (value < highest ? value : highest) : splat(lowest);
  }
  INLINE Ints code_of(Vec x) const { return __builtin_convertvector(nearest(x) - lowest, Ints); }

  // The scales that are tried put a block's extreme weight here.
  float place_of_extreme(int candidate) const {
    return lowest + (lowest < -32 ? 0.5f * candidate : 0.4f * (candidate - 3));
  }
};

// The same from an ascending table.
struct TableLevels {
  static constexpr int candidates = 8;
  float lowest;
  std::array<int8_t, 16> table;
  std::array<uint8_t, 16> thresholds = {};  // a code is at least i where `in_halves` is above entry i

  explicit TableLevels(const std::array<int8_t, 16>& table) : lowest(table[0]), table(table) {
    for (int i = 1; i < 16; ++i) thresholds[i] = table[i - 1] + table[i] + 127;
  }

  // Twice x, rounded down, plus 128. Midpoints between whole numbers are then whole too.
  INLINE static Ints in_halves(Vec x) { return __builtin_convertvector(fma(x, splat(2), splat(128)), Ints); }

  INLINE Ints code_of(Vec x) const {
    const Ints halves = in_halves(larger(splat(-64), x < 64.0f ? x : splat(64)));
    Ints code{};
    UNROLLED for (int step : {8, 4, 2, 1}) code +=
        (halves > Ints(look_up(thresholds.data(), Words(code + step)))) & step;
    return code;
  }
  INLINE Vec nearest(Vec x) const { return to_floats(Ints(look_up(table.data(), Words(code_of(x))) << 24) >> 24); }
  float place_of_extreme(int candidate) const { return lowest * (1.12f - 0.045f * candidate); }
};

INLINE Vec inverse_of(Vec scale) { return Vec(magnitude_bits(scale)) > 0x1p-120f ? 1.0f / scale : Vec{}; }
INLINE Vec further_from_zero(Vec a, Vec b) { return magnitude_bits(a) > magnitude_bits(b) ? a : b; }

// Each candidate is refitted to the codes that it gives. With `in_bfloat16`, all of them are representable in that.
template <typename Levels>
Vec best_scale(WeightBlock weights, const Levels& levels, bool in_bfloat16) {
  const auto representable = [in_bfloat16](Vec scale) { return in_bfloat16 ? round_to_bfloat16(scale) : scale; };
  Vec extreme{};
  for (Vec weight : weights) extreme = further_from_zero(weight, extreme);
  Vec best = representable(extreme / levels.lowest);
  Vec min_error = splat(infinity);
  for (int candidate = 0; candidate < Levels::candidates; ++candidate) {
    const Vec trial = representable(extreme / levels.place_of_extreme(candidate));
    const Vec inverse = inverse_of(trial);
    Vec error{}, value_dot_error{}, value_dot_value{};
    for (Vec weight : weights) {
      const Vec value = levels.nearest(weight * inverse);
      const Vec residual = fma(value, -trial, weight);
      error = fma(residual, residual, error);
      value_dot_error = fma(value, residual, value_dot_error);
      value_dot_value = fma(value, value, value_dot_value);
    }
    const Vec scale = representable(trial + value_dot_error / value_dot_value);
    const Vec change = scale - trial;
    error += change * (change * value_dot_value - 2.0f * value_dot_error);
    best = error < min_error ? scale : best;
    min_error = error < min_error ? error : min_error;
  }
  return best;
}

// Rounds up to `lanes` rows, from `first_row` on. A super-block is the inputs that share the outermost scale.
template <typename Levels>
void quantize_rows(const QuantizeCall& call, const Levels& levels, int64_t first_row, int64_t rows) {
  constexpr int64_t max_super_block = 256, max_blocks = max_super_block / 8;
  const bool has_two_levels = call.format.scale_levels == 2;
  const int64_t block = call.format.block(), super_block = int64_t{1} << call.format.scales().back().block_shift;
  const Format source_format = call.source_format;
  const int64_t item = float_bytes(source_format);

  for (int64_t start = 0; start < call.inputs; start += super_block) {
    const int64_t size = std::min(super_block, call.inputs - start), blocks = ceil_div(size, block);
    Vec weights[max_super_block], scales[max_blocks];
    int8_t codes[max_super_block][lanes];
    const auto by_lane = reinterpret_cast<float(*)[lanes]>(weights);
    std::fill_n(weights, blocks * block, Vec{});
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = call.source.row(first_row + row) + start * item;
      for (int64_t i = 0; i < size; ++i) by_lane[i][row] = read_float(source_format, from + i * item);
    }

    Vec largest{};
    for (int64_t b = 0; b < blocks; ++b) {
      scales[b] = best_scale(WeightBlock(weights + b * block, block), levels, !has_two_levels);
      largest = further_from_zero(scales[b], largest);
    }
    const Vec outermost = has_two_levels ? round_to_bfloat16(largest / -128.0f) : largest;
    for (int64_t row = 0; row < rows; ++row) {
      write(call.out.planes.back().row(first_row + row) + 2 * (start / super_block), to_bfloat16(outermost[row]));
    }

    for (int64_t b = 0; b < blocks; ++b) {
      Vec scale = outermost;
      if (has_two_levels) {
        const Vec inner = EvenLevels{-128}.nearest(scales[b] * inverse_of(outermost));
        scale *= inner;
        for (int64_t row = 0; row < rows; ++row) {
          write<int8_t>(call.out.planes[0].row(first_row + row) + start / block + b, inner[row]);
        }
      }
      const Vec inverse = inverse_of(scale);
      for (int64_t i = b * block; i < (b + 1) * block; ++i)
        store_int8(codes[i], levels.code_of(weights[i] * inverse) - 128);
    }
    for (int64_t row = 0; row < rows; ++row) {
      char* to = call.out.codes.row(first_row + row) + start;
      for (int64_t i = 0; i < size; ++i) to[i] = codes[i][row] + 128;
    }
  }
}

inline void quantize(const QuantizeCall& call, Pool& pool) {
  constexpr int64_t nanoseconds_per_weight = 4;
  const int64_t rows = call.out.rows;
  pool.for_each(ceil_div(rows, lanes), rows * call.inputs * nanoseconds_per_weight, [&](int64_t item, char*) {
    const int64_t first = item * lanes, count = std::min<int64_t>(lanes, rows - first);
    if (call.format.has_table) return quantize_rows(call, TableLevels(call.format.table), first, count);
    quantize_rows(call, EvenLevels{float(-call.format.zero)}, first, count);
  });
}

ISA_END
