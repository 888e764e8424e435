// What the GEMM asks of a product, be it in floats or in integers.
#pragma once

#include <cstdint>

#include "kernels/gemm/exact_totals.h"
#include "kernels/gemm/operands.h"
#include "kernels/gemm/tiles.h"

ISA_BEGIN

// How far a lone pass, which streams its weights at the speed of memory, prefetches.
constexpr int64_t stream_distance = 2048;

// Some rows are about to meet one panel.
struct PanelVisit {
  const char* matrix;
  int64_t panel;
  const char* next_panel;  // the thread's likely next one
  int64_t rows;
  char* scratch;

  // Several passes fetch the next panel between them, so that memory and arithmetic stay busy together.
  Prefetcher spread_over(int64_t lines_read, int64_t panel_bytes) const {
    return {next_panel, ceil_div(panel_bytes, lines_read + 1)};
  }
};

// One tile of those rows times some inputs of the panel, in grains that each begin at zero.
struct TileCall {
  Range inputs;
  int64_t grain;
  int64_t rows;
  PreparedInputs x;
  TileSums& sums;
  ExactTotals* totals;  // if there are any, each grain is added to them, and `sums` are only scratch
};

ISA_END
