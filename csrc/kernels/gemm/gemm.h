// Rows times a stack of matrices. A plain matmul, one with heads, and the grouped experts all come down to this.
//
// The rows that meet one matrix are cut into row blocks that fit a core's cache, and one item of work is a row block
// times a panel. A thread prepares a block's inputs for itself when it first meets it, which costs less than waiting
// for another.
#pragma once

#include <algorithm>
#include <span>
#include <variant>

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/exact_totals.h"
#include "kernels/gemm/float_product.h"
#include "kernels/gemm/integer_product.h"
#include "kernels/gemm/layout.h"
#include "kernels/gemm/lora.h"
#include "kernels/gemm/operands.h"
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

class Gemm {
 public:
  Gemm(const Matrix& matrix, Dtype out, float limit)
      : matrix_(matrix),
        product_(matrix.multiplies_integers() ? Product(IntegerProduct(matrix)) : Product(FloatProduct(matrix))),
        exact_(out == Dtype::float64),
        limit_(limit),
        panel_bytes_(matrix.panel_bytes()),
        grain_(exact_ ? matrix.grain : std::max<int64_t>(matrix.inputs, 1)),
        grains_(std::max<int64_t>(ceil_div(matrix.inputs, grain_), 1)),
        lines_(std::visit([](const auto& product) { return product.lines(); }, product_)),
        tile_rows_(std::visit([](const auto& product) { return product.tile_rows(); }, product_)) {
    const int64_t rows_that_fit = row_block_bytes / (std::max<int64_t>(lines_, 1) * cache_line);
    block_rows_ = std::max(rows_that_fit / max_tile_rows, int64_t{2}) * max_tile_rows;
  }

  int64_t scratch_bytes() const {
    return prepared_bytes() + std::visit([](const auto& product) { return product.scratch_bytes(); }, product_);
  }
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
    if (const auto* integers = std::get_if<IntegerProduct>(&product_)) return run(*integers, blocks, pool);
    run(std::get<FloatProduct>(product_), blocks, pool);
  }

 private:
  // A *product* prepares inputs, opens a panel, and multiplies tiles of the two.
  using Product = std::variant<FloatProduct, IntegerProduct>;

  int64_t prepared_bytes() const { return PreparedInputs::size(block_rows_, lines_) * sizeof(uint32_t); }

  void run(const auto& product, std::span<const RowBlock> blocks, Pool& pool) const {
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
          for (int64_t row = 0; row < block.size; ++row)
            product.prepare(block.weights, block.rows[row].x, x.from_row(row));
          prepared = &block;
        }
        const int64_t next_item = std::min(item + 1, items - 1);
        const char* next_weights = blocks[next_item / panels].weights + next_item % panels * panel_bytes_;
        const PanelVisit visit{block.weights, item % panels, next_weights, block.size,
                               queue.scratch() + prepared_bytes()};
        multiply_panel(product.open(visit), block, x, visit.panel);
      }
    });
  }

  void multiply_panel(auto open_panel, const RowBlock& block, PreparedInputs x, int64_t panel) const {
    const int64_t tiles = ceil_div(block.size, open_panel.tile_rows());
    const Epilogue epilogue(matrix_, panel);
    ExactTotals totals(grains_, limit_);
    alignas(cache_line) TileSums sums;

    for (int64_t tile = 0, first_row = 0; tile < tiles; ++tile) {
      const std::span rows(block.rows + first_row, ceil_div(block.size - first_row, tiles - tile));
      const auto multiply = [&](int64_t start, int64_t stop, ExactTotals* into) {
        open_panel.multiply({{start, stop}, grain_, std::ssize(rows), x.from_row(first_row), sums, into});
      };
      const bool has_lora = std::ranges::any_of(rows, [](const GemmRow& row) { return row.lora.weights; });
      const auto sum_grain = [&](int64_t grain) {
        multiply(grain * grain_, std::min((grain + 1) * grain_, matrix_.inputs), nullptr);
        if (has_lora) lora_expand(rows, panel, grain, sums);
      };

      if (!exact_) {
        sum_grain(0);  // which is all the inputs
        epilogue.write(rows, sums);
      } else {
        epilogue.begin(rows, totals);
        if (!has_lora) {
          multiply(0, matrix_.inputs, &totals);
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
  Product product_;
  bool exact_;
  float limit_;
  int64_t panel_bytes_;
  int64_t grain_, grains_;
  int64_t lines_;  // of one row's prepared inputs
  int64_t tile_rows_, block_rows_;
};

ISA_END
