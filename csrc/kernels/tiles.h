// The register tiles: a few rows times a few vectors of columns.
//
// Every sum has a lane to itself and takes its inputs in order. So its bits depend on its own row and column alone,
// and not on the shape of the tile, which is free to suit the batch and the instruction set.

// Three quarters of the registers hold sums. The rest hold the weights and one input.
constexpr int sum_registers = registers * 3 / 4;

// Walks over memory that will be wanted soon, at the pace of the arithmetic.
struct Lookahead {
  const char* address;
  int64_t stride;  // for each cache line of weights that the tile reads

  template <int lines>
  INLINE void advance() {
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch(address + line * stride);
    address += lines * stride;
  }
};

// One step of a float operand. columns(v) is the address of vector v's weights.
template <typename Operand, int rows, int vectors, typename Columns>
INLINE void multiply_step(Vec (&sums)[rows][vectors], const uint32_t* x, const Columns& columns) {
  UNROLLED for (int part = 0; part < Operand::parts; ++part) {
    Words w[vectors];
    UNROLLED for (int v = 0; v < vectors; ++v) w[v] = Operand::weights(columns(v), part);
    UNROLLED for (int r = 0; r < rows; ++r) {
      UNROLLED for (int v = 0; v < vectors; ++v) {
        sums[r][v] = Operand::multiply_add(w[v], x[r * Inputs::line_words + part], sums[r][v]);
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

// A quantised tile keeps a block's integer sums beside the float ones.
template <typename Operand>
constexpr int tile_capacity = Operand::quantized ? sum_registers / 2 : sum_registers;

template <typename Operand>
constexpr int tile_rows = std::clamp(tile_capacity<Operand> / (lanes == 4 ? 4 : 2), 1, most_tile_rows);

// As much of a panel's width as fits beside `rows` rows. A narrower tile makes several passes down the panel.
template <typename Operand>
constexpr int tile_vectors(int rows) {
  const unsigned fitting = std::min(tile_capacity<Operand> / rows, (registers - 1) / (rows + 1));
  return std::min<int>(panel_vectors, std::bit_floor(fitting));
}

// What one tile multiplies: some steps (or blocks, if quantised) of one panel, in grains that each begin at zero.
struct Stretch {
  const char* panel;
  int64_t first, stop, grain;
  int64_t groups;  // of eight inputs, in a quantised or fp8 block
};

// Adds steps [first, stop) of a float operand, which begin at `weights`. columns(address, v) is what vector v loads.
template <typename Operand, int rows, int vectors, typename Columns>
INLINE void multiply_steps(Vec (&sums)[rows][vectors], const char* weights, int64_t first, int64_t stop, Inputs x,
                           Lookahead& ahead, const Columns& columns) {
  constexpr int64_t vector_bytes = lanes * Operand::column_bytes, step_bytes = panel_columns * Operand::column_bytes;
  for (int64_t word = first * Operand::parts; word < stop * Operand::parts;) {
    const int64_t line_end = std::min(stop * Operand::parts, (word | (Inputs::line_words - 1)) + 1);
    for (const uint32_t *inputs = x.word(word), *end = inputs + (line_end - word); inputs != end;) {
      ahead.advance<step_bytes / cache_line>();
      multiply_step<Operand>(sums, inputs, [&](int v) { return columns(weights + v * vector_bytes, v); });
      inputs += Operand::parts;
      weights += step_bytes;
    }
    word = line_end;
  }
}

// Adds steps [first, stop) to the sums of the columns from `column` on.
template <typename Operand, int rows, int vectors>
INLINE void multiply_grain(Vec (&sums)[rows][vectors], const Stretch& stretch, int column, int64_t first, int64_t stop,
                           Inputs x, Lookahead& ahead) {
  const char* weights = stretch.panel + (first * panel_columns + column) * Operand::column_bytes;
  multiply_steps<Operand>(sums, weights, first, stop, x, ahead, [](const char* address, int) { return address; });
}

template <std::same_as<Fp8> Operand, int rows, int vectors>
INLINE void multiply_grain(Vec (&sums)[rows][vectors], const Stretch& stretch, int column, int64_t first, int64_t stop,
                           Inputs x, Lookahead& ahead) {
  const int64_t steps = stretch.groups * 8 / Fp8::depth;
  for (int64_t block = first / steps, end; first < stop; ++block, first = end) {
    end = std::min(stop, (block + 1) * steps);
    const char* scales = stretch.panel + block * (fp8_scale_bytes + steps * fp8_step_bytes) + 4 * column;
    const char* codes = stretch.panel + (block + 1) * fp8_scale_bytes + first * fp8_step_bytes + 2 * column;
    if (first == block * steps) ahead.advance<fp8_scale_bytes / cache_line>();
    multiply_steps<Fp8>(sums, codes, first, end, x, ahead, [&](const char* address, int v) {
      return Fp8::Scaled{address, load(scales + v * sizeof(Vec))};
    });
  }
}

template <typename Operand, int rows, int vectors>
requires(Operand::quantized) INLINE void multiply_grain(Vec (&sums)[rows][vectors], const Stretch& stretch, int column,
                                                        int64_t first, int64_t stop, Inputs x, Lookahead& ahead) {
  const int64_t groups = stretch.groups, block_bytes = block_scale_bytes + groups * Operand::group_bytes;
  for (int64_t block = first; block < stop; ++block) {
    const char* scales = stretch.panel + block * block_bytes + 2 * column;
    const char* codes = stretch.panel + block * block_bytes + block_scale_bytes + 4 * column;
    const uint32_t* line = x.line(block);
    ahead.advance<block_scale_bytes / cache_line>();

    for (int64_t group = 0, half = 0; group < groups; ++half) {
      Ints dots[rows][vectors];
      UNROLLED for (int r = 0; r < rows; ++r) {
        const Ints correction = Ints(splat_word(line[r * Inputs::line_words + Operand::correction_word + half]));
        UNROLLED for (int v = 0; v < vectors; ++v) dots[r][v] = correction;
      }
      for (const int64_t end = std::min(groups, group + Operand::half_block / 8); group < end; ++group) {
        ahead.advance<Operand::group_bytes / cache_line>();
        UNROLLED for (int word = 0; word < 2; ++word) {
          Words w[vectors];
          UNROLLED for (int v = 0; v < vectors; ++v) w[v] = Operand::codes(codes + v * sizeof(Words), word);
          UNROLLED for (int r = 0; r < rows; ++r) {
            const uint32_t inputs = line[r * Inputs::line_words + 2 * group + word];
            UNROLLED for (int v = 0; v < vectors; ++v) dots[r][v] = Operand::multiply_add(w[v], inputs, dots[r][v]);
          }
        }
        codes += Operand::group_bytes;
      }
      UNROLLED for (int v = 0; v < vectors; ++v) {
        const Vec scale = load_bfloat16(scales + 2 * v * lanes);
        UNROLLED for (int r = 0; r < rows; ++r) {
          const Vec both = scale * Vec(splat_word(line[r * Inputs::line_words + Operand::scale_word + half]));
          sums[r][v] = fma(__builtin_convertvector(dots[r][v], Vec), both, sums[r][v]);
        }
      }
    }
  }
}

// Leaves its sums in `out`, or adds each grain to `totals` if there are any.
template <typename Operand, int rows>
void multiply_tile(const Stretch& stretch, Inputs x, Lookahead& lookahead, TileSums& out, ExactTotals* totals) {
  constexpr int vectors = tile_vectors<Operand>(rows);
  Lookahead ahead = lookahead;
  for (int column = 0; column < panel_columns; column += vectors * lanes) {
    int64_t first = stretch.first;
    do {
      Vec sums[rows][vectors] = {};
      multiply_grain<Operand>(sums, stretch, column, first, std::min(first + stretch.grain, stretch.stop), x, ahead);
      if (totals) {
        totals->add(sums, column / lanes);
      } else {
        store_sums(sums, out[0] + column, panel_columns);
      }
    } while ((first += stretch.grain) < stretch.stop);
  }
  lookahead = ahead;
}
