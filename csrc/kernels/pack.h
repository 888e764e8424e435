// From a checkpoint's rows to panels. The destination starts as zeros, which is what its padding must hold.

// One block of weights, of one output in each lane.
using WeightBlock = std::span<const Vec>;

struct Codes {
  float lowest, highest;

  INLINE Vec of(Vec weight, Vec inverse_scale) const {
    const Vec code = fma(weight, inverse_scale, splat(rounder)) - rounder;
    return code > lowest ? (code < highest ? code : splat(highest)) : splat(lowest);
  }
};

INLINE Vec inverse_of(Vec scale) { return Vec(magnitude_bits(scale)) > 0x1p-120f ? 1.0f / scale : Vec{}; }

// The bfloat16 scale that leaves the least squared error, among some that put the largest weight near the lowest
// code: there is one more of those below zero than above. Each is first refitted to the codes that it gives.
inline Vec best_scale(WeightBlock weights, Codes codes) {
  constexpr int candidates = 12;
  Vec extreme{};
  for (Vec weight : weights) extreme = magnitude_bits(weight) > magnitude_bits(extreme) ? weight : extreme;
  Vec best = round_to_bfloat16(extreme / codes.lowest), least_error = splat(infinity);
  for (int candidate = 0; candidate < candidates; ++candidate) {
    const float reach = codes.lowest + (codes.highest < 8 ? 0.2f * (candidate - 6) : 0.5f * candidate);
    const Vec inverse = inverse_of(round_to_bfloat16(extreme / reach));
    Vec agreement{}, energy{};
    for (Vec weight : weights) {
      const Vec code = codes.of(weight, inverse);
      agreement = fma(code, weight, agreement);
      energy = fma(code, code, energy);
    }
    const Vec scale = round_to_bfloat16(agreement / energy);
    Vec error{};
    for (Vec weight : weights) {
      const Vec miss = fma(codes.of(weight, inverse), -scale, weight);
      error = fma(miss, miss, error);
    }
    best = error < least_error ? scale : best;
    least_error = error < least_error ? error : least_error;
  }
  return best;
}

// Packs up to `lanes` rows whose columns are neighbours in one panel.
inline void quantize_rows(const Pack& piece, const char* source, int64_t rows, char* panel, int64_t column) {
  const Packing& packing = piece.packing;
  const bool bytes = packing.format == Format::int8;
  const Codes codes = bytes ? Codes{-128, 127} : Codes{-8, 7};
  const int64_t block = packing.block(), block_bytes = packing.block_bytes(), item = float_bytes(piece.source_format);
  for (int64_t start = 0; start < packing.inputs; start += block, panel += block_bytes) {
    Vec weights[largest_block] = {};
    const int64_t size = std::min(block, packing.inputs - start);
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = source + row * piece.row_stride + start * item;
      for (int64_t i = 0; i < size; ++i) weights[i][row] = read_float(piece.source_format, from + i * item);
    }
    const Vec scale = best_scale({weights, static_cast<size_t>(block)}, codes), inverse = inverse_of(scale);
    for (int64_t row = 0; row < rows; ++row) write(panel + 2 * (column + row), to_bfloat16(scale[row]));

    const int64_t depth = bytes ? 4 : 8;
    for (int64_t step = 0; step < block / depth; ++step) {
      Words word{};
      for (int i = 0; i < depth; ++i) {
        const Words code = Words(__builtin_convertvector(codes.of(weights[step * depth + i], inverse), Ints));
        word |= bytes ? (code & 255) << 8 * i : (code + 8) << (8 * (i % 4) + (i & 4));
      }
      store(reinterpret_cast<float*>(panel + block_scale_bytes + step * code_step_bytes) + column, Vec(word), rows);
    }
  }
}

// Moves whole steps of a format that does not change, an `Item` at a time.
template <typename Item>
void transpose(const char* source, int64_t row_stride, int64_t rows, int64_t steps, char* columns) {
  for (int64_t step = 0; step < steps; ++step) {
    for (int64_t row = 0; row < rows; ++row) {
      const Item item = read<Item>(source + row * row_stride + step * sizeof(Item));
      write(columns + (step * panel_columns + row) * sizeof(Item), item);
    }
  }
}

inline void copy_rows(const Pack& piece, const char* source, int64_t rows, char* panel, int64_t column) {
  const Format format = piece.packing.format;
  const int64_t inputs = piece.packing.inputs;
  int64_t moved = 0;
  if (format == piece.source_format) {
    char* columns = panel + float_offset(format, panel_columns, 0, column);
    moved = format == Format::bfloat16 ? inputs / 2 * 2 : inputs;
    if (format == Format::float16) {
      transpose<uint16_t>(source, piece.row_stride, rows, moved, columns);
    } else {
      transpose<uint32_t>(source, piece.row_stride, rows, moved * float_bytes(format) / 4, columns);
    }
  }
  for (int64_t input = moved; input < inputs; ++input) {
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = source + row * piece.row_stride + input * float_bytes(piece.source_format);
      write_float(format, panel + float_offset(format, panel_columns, input, column + row),
                  read_float(piece.source_format, from));
    }
  }
}

// An fp8 matrix takes its rows in two pieces. Their float32 scales come first.
inline void copy_fp8_scales(const Pack& piece, const char* source, int64_t rows, char* panel, int64_t column) {
  const int64_t blocks = piece.packing.blocks(), block_bytes = piece.packing.block_bytes();
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t row = 0; row < rows; ++row) {
      const float scale = read<float>(source + row * piece.row_stride + 4 * block);
      write(panel + block * block_bytes + 4 * (column + row), scale * fp8_shortfall);
    }
  }
}

// The code for NaN would be widened as a number, so it lives on in its block's scale.
inline void copy_fp8_codes(const Pack& piece, const char* source, int64_t rows, char* panel, int64_t column) {
  const Packing& packing = piece.packing;
  for (int64_t start = 0; start < packing.inputs; start += packing.block()) {
    const int64_t size = std::min(packing.block(), packing.inputs - start);
    char* block = panel + start / packing.block() * packing.block_bytes();
    char* columns = block + fp8_scale_bytes + 2 * column;
    transpose<uint16_t>(source + start, piece.row_stride, rows, size / 2, columns);
    for (int64_t row = 0; row < rows; ++row) {
      const char* codes = source + row * piece.row_stride + start;
      if (size % 2) columns[size / 2 * fp8_step_bytes + 2 * row] = codes[size - 1];
      if (std::memchr(codes, 0x7f, size) || std::memchr(codes, 0xff, size))
        write(block + 4 * (column + row), not_a_number);
    }
  }
}

inline auto packer_of(const Pack& piece) {
  if (piece.packing.format == Format::fp8) return piece.source_format == Format::fp8 ? copy_fp8_codes : copy_fp8_scales;
  return is_quantized(piece.packing.format) ? quantize_rows : copy_rows;
}

inline void pack(const Pack& piece, Pool& pool) {
  const Packing& packing = piece.packing;
  pool.for_each(ceil_div(piece.rows, panel_columns), piece.rows * packing.inputs, [&](int64_t item, char*) {
    const int64_t stop = std::min(piece.rows, (item + 1) * panel_columns);
    for (int64_t row = item * panel_columns, rows; row < stop; row += rows) {
      const int64_t output = piece.first_output + row, column = packing.column_of(output);
      rows = std::min({lanes - column % lanes, stop - row, packing.width() - output % packing.width()});
      char* panel = piece.matrix + packing.panel_of(output) * packing.panel_bytes();
      packer_of(piece)(piece, piece.source + row * piece.row_stride, rows, panel, column);
    }
  });
}
