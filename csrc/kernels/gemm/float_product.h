// Multiplies in floats. Integer weights are first widened a panel at a time, and give the bits of their float32 copy.
#pragma once

#include <concepts>
#include <utility>

#include "kernels/gemm/operands.h"
#include "kernels/gemm/product.h"
#include "kernels/gemm/strips.h"
#include "kernels/gemm/tiles.h"

ISA_BEGIN

class FloatProduct {
 public:
  struct OpenPanel {
    const FloatProduct& product;
    const char* weights;
    Prefetcher prefetcher;

    int64_t tile_rows() const { return float_tile_rows; }

    void multiply(const TileCall& call) {
      const int pairs = product.depth_ - 1;
      const auto slices = [pairs](int64_t inputs) { return (inputs + pairs) >> pairs; };
      const PanelRange range{weights, call.inputs.start >> pairs, slices(call.inputs.stop), slices(call.grain),
                             product.matrix_.fp8_block / Fp8::depth};
      product.tiles_[call.rows - 1](range, call.x, prefetcher, call.sums, call.totals);
    }
  };

  explicit FloatProduct(const Matrix& matrix) : matrix_(matrix) {
    const auto specialize = [this]<typename Operand>(Operand) {
      depth_ = Operand::depth;
      lines_ = Operand::lines(matrix_.inputs);
      prepare_ = prepare_row<Operand>;
      tiles_ = tile_functions<Operand>(std::make_integer_sequence<int, float_tile_rows>{});
    };
    if (matrix.format == Format::fp8) {
      specialize(Fp8{});
    } else {
      with_float_operand(matrix.format == Format::integer ? Format::float32 : matrix.format, matrix.rounds_inputs,
                         specialize);
    }
  }

  int64_t lines() const { return lines_; }
  int64_t tile_rows() const { return float_tile_rows; }
  int64_t scratch_bytes() const { return DequantizeScratch::bytes(matrix_); }

  void prepare(const char*, const float* x, PreparedInputs row) const { prepare_(x, matrix_.inputs, row); }

  OpenPanel open(const PanelVisit& visit) const {
    if (matrix_.format == Format::integer) return open_integers(visit);
    const char* weights = visit.matrix + visit.panel * matrix_.panel_bytes();
    const int64_t tiles = ceil_div(visit.rows, float_tile_rows);
    const int64_t passes = tiles * panel_vectors / tile_vectors(ceil_div(visit.rows, tiles));
    if (passes == 1) return {*this, weights, {weights + stream_distance, cache_line}};
    return {*this, weights, visit.spread_over(passes * matrix_.panel_bytes() / cache_line, matrix_.panel_bytes())};
  }

 private:
  using TileFunction = void (*)(const PanelRange&, PreparedInputs, Prefetcher&, TileSums&, ExactTotals*);

  template <typename Operand>
  static void prepare_row(const float* x, int64_t inputs, PreparedInputs row) {
    Operand::prepare(x, inputs, row);
  }

  template <typename Operand, int... index>
  static const TileFunction* tile_functions(std::integer_sequence<int, index...>) {
    static constexpr TileFunction table[] = {multiply_tile<Operand, index + 1>...};
    return table;
  }

  OpenPanel open_integers(const PanelVisit& visit) const {
    BumpAllocator memory(visit.scratch);
    const DequantizeScratch scratch(matrix_, memory);
    for (int half : {0, 1})
      dequantize_strip(matrix_, visit.matrix, visit.panel, half, scratch.strips[half], scratch.panel);
    const int64_t lines_read = ceil_div(visit.rows, float_tile_rows) * 2 * matrix_.inputs;
    const Prefetcher prefetcher = visit.spread_over(lines_read, matrix_.panel_bytes());
    return {*this, reinterpret_cast<const char*>(scratch.panel), prefetcher};
  }

  const Matrix& matrix_;
  int depth_;
  int64_t lines_;
  void (*prepare_)(const float*, int64_t, PreparedInputs);
  const TileFunction* tiles_;  // by rows less one
};

ISA_END
