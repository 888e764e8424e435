// The register tiles on floats: a few rows times a few vectors of columns.
//
// Every sum has a lane to itself and takes its inputs in order. So its bits depend on its own row and column alone,
// and not on the shape of the tile, which is free to suit the batch and the instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>

#include "kernels/gemm/exact_totals.h"
#include "kernels/gemm/layout.h"
#include "kernels/gemm/operands.h"
#include "kernels/simd/vector.h"

ISA_BEGIN

// Three quarters of the registers hold sums. The rest hold the weights and one input.
constexpr int sum_registers = registers * 3 / 4;

// Prefetches memory that will be wanted soon, at the pace of the arithmetic.
struct Prefetcher {
  const char* address;
  int64_t stride;  // for each cache line of weights that the tile reads

  template <int lines>
  INLINE void advance() {
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch(address + line * stride);
    address += lines * stride;
  }
};

// One slice of a float operand. columns(v) is the address of vector v's weights.
template <typename Operand, int rows, int vectors, typename Columns>
INLINE void multiply_slice(Vec (&sums)[rows][vectors], const uint32_t* x, const Columns& columns) {
  UNROLLED for (int part = 0; part < Operand::parts; ++part) {
    Words w[vectors];
    UNROLLED for (int v = 0; v < vectors; ++v) w[v] = Operand::weights(columns(v), part);
    UNROLLED for (int r = 0; r < rows; ++r) {
      UNROLLED for (int v = 0; v < vectors; ++v) {
        sums[r][v] = Operand::multiply_add(w[v], x[r * PreparedInputs::line_words + part], sums[r][v]);
      }
    }
  }
}

template <int rows, int vectors>
INLINE void store_sums(const Vec (&sums)[rows][vectors], float* out, int64_t row_stride) {
  UNROLLED for (int r = 0; r < rows; ++r) {
    UNROLLED for (int v = 0; v < vectors; ++v) store(out + r * row_stride + v * lanes, sums[r][v]);
  }
}

constexpr int float_tile_rows = std::clamp(sum_registers / (lanes == 4 ? 4 : 2), 1, max_tile_rows);

// As much of a panel's width as fits beside `rows` rows. A narrower tile makes several passes down the panel.
constexpr int tile_vectors(int rows) {
  const unsigned fitting = std::min(sum_registers / rows, (registers - 1) / (rows + 1));
  return std::min<int>(panel_vectors, std::bit_floor(fitting));
}

// What one tile multiplies: some slices of one panel, in grains that each begin at zero.
struct PanelRange {
  const char* panel;
  int64_t first, stop;
  int64_t grain;             // its length
  int64_t slices_per_block;  // of fp8
};

// Adds slices [first, stop) of a float operand, which begin at `weights`. columns(address, v) is what vector v loads.
template <typename Operand, int rows, int vectors, typename Columns>
INLINE void multiply_slices(Vec (&sums)[rows][vectors], const char* weights, int64_t first, int64_t stop,
                            PreparedInputs x, Prefetcher& prefetcher, const Columns& columns) {
  constexpr int64_t vector_bytes = lanes * Operand::column_bytes;
  constexpr int64_t slice_bytes = panel_columns * Operand::column_bytes;
  int64_t word = first * Operand::parts;
  while (word < stop * Operand::parts) {
    const int64_t line_end = std::min(stop * Operand::parts, (word | (PreparedInputs::line_words - 1)) + 1);
    const uint32_t* inputs = x.word(word);
    const uint32_t* const end = inputs + (line_end - word);
    while (inputs != end) {
      prefetcher.advance<slice_bytes / cache_line>();
      multiply_slice<Operand>(sums, inputs, [&](int v) { return columns(weights + v * vector_bytes, v); });
      inputs += Operand::parts;
      weights += slice_bytes;
    }
    word = line_end;
  }
}

// Adds slices [first, stop) to the sums of the columns from `column` on.
template <typename Operand, int rows, int vectors>
INLINE void multiply_grain(Vec (&sums)[rows][vectors], const PanelRange& range, int column, int64_t first, int64_t stop,
                           PreparedInputs x, Prefetcher& prefetcher) {
  const char* weights = range.panel + (first * panel_columns + column) * Operand::column_bytes;
  multiply_slices<Operand>(sums, weights, first, stop, x, prefetcher, [](const char* address, int) { return address; });
}

// The same for fp8, whose scales change with each block.
template <std::same_as<Fp8> Operand, int rows, int vectors>
INLINE void multiply_grain(Vec (&sums)[rows][vectors], const PanelRange& range, int column, int64_t first, int64_t stop,
                           PreparedInputs x, Prefetcher& prefetcher) {
  const int64_t slices_per_block = range.slices_per_block;
  for (int64_t block = first / slices_per_block; first < stop; ++block) {
    const int64_t end = std::min(stop, (block + 1) * slices_per_block);
    const char* scales = range.panel + block * (fp8_scale_bytes + slices_per_block * fp8_slice_bytes) + 4 * column;
    const char* codes = range.panel + (block + 1) * fp8_scale_bytes + first * fp8_slice_bytes + 2 * column;
    if (first == block * slices_per_block) prefetcher.advance<fp8_scale_bytes / cache_line>();
    multiply_slices<Fp8>(sums, codes, first, end, x, prefetcher, [&](const char* address, int v) {
      return Fp8::Scaled{address, load(scales + v * sizeof(Vec))};
    });
    first = end;
  }
}

// Leaves its sums in `out`, or adds each grain to `totals` if there are any.
template <typename Operand, int rows>
void multiply_tile(const PanelRange& range, PreparedInputs x, Prefetcher& shared_prefetcher, TileSums& out,
                   ExactTotals* totals) {
  constexpr int vectors = tile_vectors(rows);
  Prefetcher prefetcher = shared_prefetcher;  // a copy, which can stay in registers
  for (int column = 0; column < panel_columns; column += vectors * lanes) {
    int64_t first = range.first;
    do {
      Vec sums[rows][vectors] = {};
      multiply_grain<Operand>(sums, range, column, first, std::min(first + range.grain, range.stop), x, prefetcher);
      if (totals) {
        totals->add(sums, column / lanes);
      } else {
        store_sums(sums, out[0] + column, panel_columns);
      }
      first += range.grain;
    } while (first < range.stop);
  }
  shared_prefetcher = prefetcher;
}

ISA_END
