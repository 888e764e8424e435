// Multiplies integer weights by inputs that are rounded to int8.
//
// A few rows wait for memory, and unpack each code as they use it. More rows unpack a strip once, and then all formats
// share the same tiles. The integer sums are the same either way, so a prefill has the bits of a decode.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/gemm/int8_inputs.h"
#include "kernels/gemm/integer_tiles.h"
#include "kernels/gemm/product.h"
#include "kernels/gemm/strips.h"

ISA_BEGIN

using StripTile = void (*)(const OpenStrip&, const TileCall&, Prefetcher&);
using StripTiles = std::span<const StripTile>;  // by rows less one

template <typename Codes, bool is_small, int run, int... index>
StripTiles strip_tiles(std::integer_sequence<int, index...>) {
  static constexpr StripTile table[] = {multiply_strip<Codes, is_small, run, index + 1>...};
  return table;
}

template <bool is_small, int run>
StripTiles unpacked_tiles() {
  return strip_tiles<UnpackedCodes, is_small, run>(std::make_integer_sequence<int, integer_tile_rows<is_small>>{});
}

template <typename Codes, int run, bool is_small = true>
StripTiles packed_tiles() {
  constexpr int rows = std::min(4, integer_tile_rows<is_small>);
  return strip_tiles<Codes, is_small, run>(std::make_integer_sequence<int, rows>{});
}

// How one strip of each panel is multiplied.
struct StripPlan {
  const StripLayout& layout;
  ByteForm form;
  InputRounding rounding;
  StripTiles packed, unpacked;

  StripPlan(const StripLayout& layout, int64_t grain) : layout(layout), form(layout) {
    // Inputs have outliers, which cost their neighbours precision. Beside weights of 8 bits that shows.
    const bool long_runs = form.is_small && layout.block() >= 32 && grain % 32 == 0;
    rounding = {
        .run = long_runs ? 32 : 16,
        .weight_offset = form.is_small ? form.centre : byte_offset,
        .in_halves = form.is_small && small_sums_in_halves,
        .max_codes = form.is_small ? INT16_MAX / std::max(form.reach, 16) : INT16_MAX,
    };
    unpacked = long_runs       ? unpacked_tiles<true, 32>()
               : form.is_small ? unpacked_tiles<true, 16>()
                               : unpacked_tiles<false, 16>();
    packed = layout.bits == 8 ? unpacked : tiles_on_packed_codes(long_runs);
  }

 private:
  // Each costs time to compile, so only the formats that files have get their own.
  StripTiles tiles_on_packed_codes(bool long_runs) const {
    if (layout.has_table && !form.is_small) return packed_tiles<Codes<4, true>, 16, false>();
    if (layout.has_table) return long_runs ? packed_tiles<Codes<4, true>, 32>() : packed_tiles<Codes<4, true>, 16>();
    if (layout.bits == 6) return long_runs ? packed_tiles<Codes<6>, 32>() : packed_tiles<Codes<6>, 16>();
    if (layout.bits == 5 && long_runs) return packed_tiles<Codes<5>, 32>();
    if (layout.bits == 4 && long_runs) return packed_tiles<Codes<4>, 32>();
    if (layout.bits == 3 && !long_runs) return packed_tiles<Codes<3>, 16>();
    if (layout.bits == 2 && !long_runs) return packed_tiles<Codes<2>, 16>();
    return {};
  }
};

class IntegerProduct {
 public:
  class OpenPanel {
   public:
    OpenPanel(const IntegerProduct& product, const PanelVisit& visit)
        : product_(product), visit_(visit), memory_(visit.scratch) {
      const auto& [first, second] = product.plans_;
      const int64_t packed_rows = std::min(first.packed.size(), second.packed.size());
      stays_packed_ = visit.rows <= 2 * packed_rows;
      tile_rows_ = stays_packed_ ? packed_rows : product.tile_rows();
      const int64_t tiles = ceil_div(visit.rows, tile_rows_);
      streams_ = tiles == 1;
      if (streams_) {
        prefetcher_ = {visit.matrix + product.matrix_.strip_offset(visit.panel, 0) + stream_distance, cache_line};
        return;
      }
      const int64_t lines_of_two_units =
          stays_packed_ ? first.layout.bits + second.layout.bits : 2 * UnpackedCodes::bits;
      const int64_t lines_read = tiles * first.layout.units * lines_of_two_units;
      prefetcher_ = visit.spread_over(lines_read, product.matrix_.panel_bytes());
    }

    int64_t tile_rows() const { return tile_rows_; }

    void multiply(const TileCall& call) {
      for (int half : {0, 1}) {
        if (tiles_[half].empty()) open_strip(half);
        TileCall own = call;
        if (half) own.x = product_.inputs_of_second_strip(call.x);
        Prefetcher idle{strips_[half].codes, 0};
        const bool has_streamed = streams_ && !stays_packed_ && product_.plans_[half].layout.bits < 8;
        tiles_[half][call.rows - 1](strips_[half], own, has_streamed ? idle : prefetcher_);
      }
    }

   private:
    void open_strip(int half) {
      const StripPlan& plan = product_.plans_[half];
      const StripLayout& layout = plan.layout;
      const char* strip = visit_.matrix + product_.matrix_.strip_offset(visit_.panel, half);
      const StripScratch scratch(layout, memory_);
      for (int64_t done = 0; streams_ && done < layout.codes_offset; done += cache_line) prefetcher_.advance<1>();
      scratch.expand_planes(layout, strip);

      Prefetcher idle{strip, 0};
      tiles_[half] = stays_packed_ ? plan.packed : plan.unpacked;
      strips_[half] = {
          .codes = stays_packed_
                       ? strip + layout.codes_offset
                       : unpacked_codes(layout, plan.form, strip, scratch.codes, streams_ ? prefetcher_ : idle),
          .table = plan.form.table,
          .scales = scratch.scales,
          .offsets = offsets_from_centre(plan, scratch),
          .block_shift = layout.planes[0].block_shift,
          .first_column = half * int{strip_columns},
      };
    }

    // Null if the centre is every block's zero.
    static const StripRow* offsets_from_centre(const StripPlan& plan, const StripScratch& scratch) {
      const bool has_minima = plan.layout.minimum_levels, has_zeros = plan.layout.zero_levels;
      const Vec centre = splat(plan.form.centre - plan.form.zero);
      if (!has_zeros && plan.form.centre == plan.form.zero) return has_minima ? scratch.offsets : nullptr;
      for (int64_t entry = 0, entries = plan.layout.entries(); entry < entries; ++entry) {
        UNROLLED for (int v = 0; v < strip_vectors; ++v) {
          Vec& offset = scratch.offsets[entry].vectors[v];
          const Vec steps = has_zeros ? centre - scratch.zeros[entry].vectors[v] : centre;
          offset = fma(steps, scratch.scales[entry].vectors[v], has_minima ? offset : Vec{});
        }
      }
      return scratch.offsets;
    }

    const IntegerProduct& product_;
    PanelVisit visit_;
    BumpAllocator memory_;
    bool stays_packed_, streams_;
    int64_t tile_rows_;
    Prefetcher prefetcher_;
    StripTiles tiles_[2];  // empty until the strip is opened, which waits for its first tile
    OpenStrip strips_[2];
  };

  explicit IntegerProduct(const Matrix& matrix)
      : matrix_(matrix),
        plans_{{matrix.strips[0], matrix.grain}, {matrix.strips[1], matrix.grain}},
        second_line_(strips_share_inputs() ? 0 : matrix.strips[0].units) {}

  int64_t lines() const { return second_line_ + matrix_.strips[0].units; }
  int64_t tile_rows() const { return std::min(plans_[0].unpacked.size(), plans_[1].unpacked.size()); }

  int64_t scratch_bytes() const {
    BumpAllocator measure;
    for (const StripLayout& layout : matrix_.strips) StripScratch(layout, measure);
    return measure.used();
  }

  void prepare(const char* matrix, const float* x, PreparedInputs row) const {
    for (int half = 0; half <= (second_line_ > 0); ++half) {
      const char* order = matrix_.strips[half].sorted ? matrix + matrix_.index_offset(half) : nullptr;
      round_inputs(x, matrix_.inputs, order, plans_[half].rounding, half ? inputs_of_second_strip(row) : row);
    }
  }

  OpenPanel open(const PanelVisit& visit) const { return {*this, visit}; }

 private:
  bool strips_share_inputs() const {
    return plans_[0].rounding == plans_[1].rounding && !(matrix_.gated && matrix_.has_sorted_inputs());
  }
  PreparedInputs inputs_of_second_strip(PreparedInputs x) const { return {x.line(second_line_), x.rows}; }

  const Matrix& matrix_;
  StripPlan plans_[2];
  int64_t second_line_;  // where the second strip's inputs begin, if they differ
};

ISA_END
