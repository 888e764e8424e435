// Rows times a stack of matrices. A plain matmul, one with heads, and the grouped experts all come down to this.
//
// The rows that meet one matrix are cut into row blocks that fit a core's cache, and one item of work is a row block
// times a panel. A thread prepares a block's inputs for itself when it first meets it, which costs less than waiting
// for another.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/exact_totals.h"
#include "kernels/gemm/layout.h"
#include "kernels/gemm/lora.h"
#include "kernels/gemm/operands.h"
#include "kernels/gemm/tiles.h"
#include "runtime/pool.h"

ISA_BEGIN

// Some rows, and the matrix that they meet.
struct RowBlock {
  const char* weights;
  const GemmRow* rows;
  int64_t size;
};

// Prepared inputs share the level 2 cache with two panels.
constexpr int64_t row_block_bytes = 320 << 10;
// How far a lone pass, which streams its weights at the speed of memory, prefetches.
constexpr int64_t stream_distance = 2048;

class Gemm {
 public:
  Gemm(const Matrix& matrix, Dtype out, float limit)
      : matrix_(matrix), exact_(out == Dtype::float64), limit_(limit), panel_bytes_(matrix.panel_bytes()) {
    with_operand(matrix, [&]<typename Operand>(Operand) { specialize<Operand>(); });
    const int64_t rows_that_fit = row_block_bytes / (std::max<int64_t>(lines_, 1) * cache_line);
    block_rows_ = std::max(rows_that_fit / max_tile_rows, int64_t{2}) * max_tile_rows;
  }

  int64_t scratch_bytes() const { return PreparedInputs::size(block_rows_, lines_) * sizeof(uint32_t); }
  int64_t blocks_for(int64_t rows) const { return ceil_div(rows, block_rows_); }

  // Appends even blocks of the rows that meet matrix `slot` of the stack, and returns the new end.
  RowBlock* append_blocks(int64_t slot, const GemmRow* rows, int64_t count, RowBlock* end) const {
    const int64_t tiles = ceil_div(count, tile_rows_);
    const int64_t blocks = blocks_for(count);
    const auto edge = [&](int64_t block) { return std::min(tiles * block / blocks * tile_rows_, count); };
    for (int64_t block = 0; block < blocks; ++block) {
      *end++ = {.weights = matrix_.weights(slot), .rows = rows + edge(block), .size = edge(block + 1) - edge(block)};
    }
    return end;
  }

  void run(std::span<const RowBlock> blocks, Pool& pool) const {
    constexpr int64_t bytes_per_nanosecond = 20, rows_per_pass = 8;
    const int64_t panels = matrix_.panels();
    const int64_t items = blocks.size() * panels;
    int64_t passes = 0;
    for (const RowBlock& block : blocks) passes += ceil_div(block.size, rows_per_pass);

    pool.share(items, passes * matrix_.bytes() / bytes_per_nanosecond, [&](Pool::WorkQueue& queue) {
      const RowBlock* prepared = nullptr;
      for (int64_t item; (item = queue.next()) >= 0;) {
        const RowBlock& block = blocks[item / panels];
        const PreparedInputs x{reinterpret_cast<uint32_t*>(queue.scratch()), block.size};
        if (prepared != &block) {
          prepare_(matrix_, block, x);
          prepared = &block;
        }
        const int64_t next_item = std::min(item + 1, items - 1);
        const char* next_weights = blocks[next_item / panels].weights + next_item % panels * panel_bytes_;
        multiply_panel(block, x, item % panels, next_weights);
      }
    });
  }

 private:
  using TileFunction = void (*)(const PanelRange&, PreparedInputs, Prefetcher&, TileSums&, ExactTotals*);

  template <typename Operand>
  static void prepare(const Matrix& matrix, const RowBlock& block, PreparedInputs x) {
    const int64_t inputs = matrix.inputs, inputs_per_scale = matrix.block();
    for (int64_t row = 0; row < block.size; ++row) {
      if constexpr (Operand::quantized) {
        Operand::prepare(block.rows[row].x, inputs, inputs_per_scale, x.from_row(row));
      } else {
        Operand::prepare(block.rows[row].x, inputs, x.from_row(row));
      }
    }
  }

  template <typename Operand, int... index>
  static constexpr TileFunction tile_table[] = {multiply_tile<Operand, index + 1>...};

  template <typename Operand, int... index>
  static const TileFunction* tile_functions(std::integer_sequence<int, index...>) {
    return tile_table<Operand, index...>;
  }

  // Takes the sizes and functions that suit the matrix's format.
  template <typename Operand>
  void specialize() {
    int64_t depth;
    if constexpr (Operand::quantized) {
      depth = matrix_.block();
      lines_ = ceil_div(matrix_.inputs, depth);
    } else {
      depth = Operand::depth;
      lines_ = Operand::lines(matrix_.inputs);
    }
    slices_ = ceil_div(matrix_.inputs, depth);
    grain_slices_ = exact_ ? ceil_div(matrix_.grain, depth) : std::max<int64_t>(slices_, 1);
    grains_ = std::max<int64_t>(ceil_div(slices_, grain_slices_), 1);
    groups_ = matrix_.block() / 8;
    prepare_ = prepare<Operand>;
    tile_rows_ = tile_rows<Operand>;
    tile_vectors_ = tile_vectors<Operand>;
    tile_functions_ = tile_functions<Operand>(std::make_integer_sequence<int, tile_rows<Operand>>{});
  }

  void multiply_panel(const RowBlock& block, PreparedInputs x, int64_t panel, const char* next_weights) const {
    const char* weights = block.weights + panel * panel_bytes_;
    const int64_t tiles = ceil_div(block.size, tile_rows_);
    const int64_t passes = tiles * panel_vectors / tile_vectors_(ceil_div(block.size, tiles));
    // Several passes fetch the next panel between them, so that memory and arithmetic stay busy together.
    Prefetcher prefetcher = passes == 1 ? Prefetcher{weights + stream_distance, cache_line}
                                        : Prefetcher{next_weights, ceil_div(cache_line, passes)};
    const Epilogue epilogue(matrix_, panel);
    ExactTotals totals(grains_, limit_);
    alignas(cache_line) TileSums sums;

    for (int64_t tile = 0, first_row = 0; tile < tiles; ++tile) {
      const std::span rows(block.rows + first_row, ceil_div(block.size - first_row, tiles - tile));
      const auto multiply = [&](int64_t start, int64_t stop, ExactTotals* into) {
        const PanelRange range{weights, start, stop, grain_slices_, groups_};
        tile_functions_[rows.size() - 1](range, x.from_row(first_row), prefetcher, sums, into);
      };
      const bool has_lora = std::ranges::any_of(rows, [](const GemmRow& row) { return row.lora.weights; });
      const auto sum_grain = [&](int64_t grain) {
        multiply(grain * grain_slices_, std::min((grain + 1) * grain_slices_, slices_), nullptr);
        if (has_lora) lora_expand(rows, panel, grain, sums);
      };

      if (!exact_) {
        sum_grain(0);  // which is all the inputs
        epilogue.write(rows, sums);
      } else {
        epilogue.begin(rows, totals);
        if (!has_lora) {
          multiply(0, slices_, &totals);
        } else {
          for (int64_t grain = 0; grain < grains_; ++grain) {
            sum_grain(grain);
            totals.add(sums, rows.size());
          }
        }
        if (!totals.take_overflow()) {
          epilogue.write(rows, totals);
        } else {
          for (int64_t grain = 0; grain < grains_; ++grain) {
            sum_grain(grain);
            epilogue.add_grain(rows, sums, totals, limit_, grain == 0);
          }
        }
      }
      first_row += rows.size();
    }
  }

  const Matrix& matrix_;
  bool exact_;
  float limit_;
  int64_t panel_bytes_;
  int64_t lines_;                           // of one row's prepared inputs
  int64_t slices_, grain_slices_, grains_;  // a quantised format counts its blocks in place of slices
  int64_t groups_;                          // see PanelRange
  int64_t tile_rows_, block_rows_;
  void (*prepare_)(const Matrix&, const RowBlock&, PreparedInputs);
  int (*tile_vectors_)(int rows);
  const TileFunction* tile_functions_;  // by rows less one
};

ISA_END
