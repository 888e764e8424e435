#include "kernels/gemm/pack.h"

#include <algorithm>
#include <cstring>

namespace seamline {
namespace {

// Some consecutive rows of the source, which are neighbours in one half of a panel.
struct Neighbours {
  int64_t first_row, rows;
  int64_t panel, column;

  SourceRows of(const SourceRows& source) const { return {source.row(first_row), source.stride}; }
};

template <typename Body>
void for_neighbours(const Packing& packing, int64_t first_output, int64_t rows, Pool& pool, const Body& body) {
  pool.for_each(ceil_div(rows, panel_columns), rows * packing.inputs, [&](int64_t item, char*) {
    const int64_t stop = std::min(rows, (item + 1) * panel_columns);
    int64_t row = item * panel_columns;
    while (row < stop) {
      const int64_t output = first_output + row;
      const int64_t column = packing.column_of(output);
      const int64_t left_in_half = packing.width() - output % packing.width();
      const int64_t count = std::min({strip_columns - column % strip_columns, stop - row, left_in_half});
      body(Neighbours{row, count, packing.panel_of(output), column});
      row += count;
    }
  });
}

// Moves whole slices of so many `columns`, an `Item` at a time.
template <typename Item>
void transpose_slices(const SourceRows& source, int64_t rows, int64_t slices, char* out, int64_t columns) {
  for (int64_t slice = 0; slice < slices; ++slice) {
    for (int64_t row = 0; row < rows; ++row) {
      write(out + (slice * columns + row) * sizeof(Item), read<Item>(source.row(row) + slice * sizeof(Item)));
    }
  }
}

void copy_floats(const PackCall& call, const Neighbours& where) {
  const Format format = call.packing.format;
  const int64_t inputs = call.packing.inputs;
  const SourceRows source = where.of(call.source);
  char* panel = call.matrix + where.panel * call.packing.panel_bytes();
  int64_t moved = 0;
  if (format == call.source_format) {
    char* columns = panel + float_offset(format, panel_columns, 0, where.column);
    moved = format == Format::bfloat16 ? inputs / 2 * 2 : inputs;
    if (format == Format::float16) {
      transpose_slices<uint16_t>(source, where.rows, moved, columns, panel_columns);
    } else {
      transpose_slices<uint32_t>(source, where.rows, moved * float_bytes(format) / 4, columns, panel_columns);
    }
  }
  for (int64_t input = moved; input < inputs; ++input) {
    for (int64_t row = 0; row < where.rows; ++row) {
      const float weight = read_float(call.source_format, source.row(row) + input * float_bytes(call.source_format));
      write_float(format, panel + float_offset(format, panel_columns, input, where.column + row), weight);
    }
  }
}

// The code for NaN would be widened as a number, so it lives on in its block's scale.
void copy_fp8(const Packing& packing, char* matrix, const QuantizedRows& from, const Neighbours& where) {
  const SourceRows scales = where.of(from.planes[0]);
  for (int64_t index = 0; index < packing.fp8_blocks(); ++index) {
    const int64_t start = index * packing.fp8_block, size = std::min(packing.fp8_block, packing.inputs - start);
    const SourceRows codes{from.codes.row(where.first_row) + start, from.codes.stride};
    char* block = matrix + where.panel * packing.panel_bytes() + index * packing.fp8_block_bytes();
    char* columns = block + fp8_scale_bytes + 2 * where.column;
    transpose_slices<uint16_t>(codes, where.rows, size / 2, columns, panel_columns);
    for (int64_t row = 0; row < where.rows; ++row) {
      if (size % 2) columns[size / 2 * fp8_slice_bytes + 2 * row] = codes.row(row)[size - 1];
      const bool has_nan = std::memchr(codes.row(row), 0x7f, size) || std::memchr(codes.row(row), 0xff, size);
      const float scale = read<float>(scales.row(row) + 4 * index) * fp8_scale_factor;
      write(block + 4 * (where.column + row), has_nan ? not_a_number : scale);
    }
  }
}

void copy_plane(const Plane& plane, const SourceRows& source, int64_t rows, char* strip, int64_t column) {
  char* out = strip + plane.offset + column * plane.item_bytes();
  if (plane.item_bytes() == 4) return transpose_slices<uint32_t>(source, rows, plane.entries, out, strip_columns);
  if (plane.item_bytes() == 2) return transpose_slices<uint16_t>(source, rows, plane.entries, out, strip_columns);
  if (plane.type != ScaleType::uint4) return transpose_slices<uint8_t>(source, rows, plane.entries, out, strip_columns);
  for (int64_t entry = 0; entry < plane.entries; entry += 2) {
    for (int64_t row = 0; row < rows; ++row) {
      const char* pair = source.row(row) + entry;
      const int second = entry + 1 < plane.entries ? pair[1] & 15 : 0;
      out[plane.entry_offset(entry) + row] = (pair[0] & 15) | second << 4;
    }
  }
}

// Codes of 8 bits are kept as signed bytes, 128 below their value.
template <int bits>
void copy_codes(const SourceRows& source, int64_t rows, int64_t inputs, char* columns) {
  for (int64_t start = 0; start < inputs; start += unit_inputs, columns += bits * code_slice_bytes) {
    for (int64_t row = 0; row < rows; ++row) {
      uint32_t words[unit_words] = {}, slices[bits] = {};
      if (start + unit_inputs <= inputs) {
        std::memcpy(words, source.row(row) + start, unit_inputs);
      } else {
        std::memcpy(words, source.row(row) + start, inputs - start);
      }
#pragma GCC unroll 8
      for (int word = 0; word < unit_words; ++word) {
        const BitField low = low_field(bits, word), high = high_field(bits, word);
        slices[low.slice] |= (words[word] & low.mask()) << low.shift;
        if (high.bits) slices[high.slice] |= (words[word] >> low.bits & high.mask()) << high.shift;
      }
#pragma GCC unroll 8
      for (int slice = 0; slice < bits; ++slice) {
        write<uint32_t>(columns + slice * code_slice_bytes + 4 * row, slices[slice] ^ (bits == 8 ? 0x80808080 : 0));
      }
    }
  }
}

void copy_integers(const Packing& packing, char* matrix, const QuantizedRows& from, const Neighbours& where) {
  constexpr decltype(&copy_codes<8>) by_bits[] = {nullptr,       nullptr,       copy_codes<2>,
                                                  copy_codes<3>, copy_codes<4>, copy_codes<5>,
                                                  copy_codes<6>, nullptr,       copy_codes<8>};
  const int half = where.column / strip_columns;
  const int64_t column = where.column % strip_columns;
  const StripLayout& layout = packing.strips[half];
  char* strip = matrix + packing.strip_offset(where.panel, half);
  for (size_t i = 0; i < from.planes.size(); ++i) {
    copy_plane(layout.planes[i], where.of(from.planes[i]), where.rows, strip, column);
  }
  by_bits[layout.bits](where.of(from.codes), where.rows, packing.inputs, strip + layout.codes_offset + 4 * column);
}

}  // namespace

void pack_floats(const PackCall& call, Pool& pool) {
  for_neighbours(call.packing, call.first_output, call.rows, pool,
                 [&](const Neighbours& where) { copy_floats(call, where); });
}

void pack_codes(const Packing& packing, char* matrix, int64_t first_output, const QuantizedRows& rows, Pool& pool) {
  const auto copy = packing.format == Format::fp8 ? copy_fp8 : copy_integers;
  for_neighbours(packing, first_output, rows.rows, pool,
                 [&](const Neighbours& where) { copy(packing, matrix, rows, where); });

  const int half = packing.gated && first_output >= packing.width();
  if (!packing.strips[half].has_index()) return;
  char* index = matrix + packing.index_offset(half);
  for (int64_t input = 0; input < packing.inputs; ++input) write<uint16_t>(index + 2 * input, rows.index[input]);
}

}  // namespace seamline
