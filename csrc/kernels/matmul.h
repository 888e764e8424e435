// Rows times a stack of matrices. A plain matmul, one with heads, and the grouped experts all come down to this.
//
// The rows that meet one matrix are cut into batches that fit a core's cache, and one item of work is a batch times
// a panel. A thread prepares a batch for itself when it first meets it, which costs less than waiting for another.

struct Batch {
  const char* weights;
  const ProductRow* rows;
  int64_t size;
};

// Prepared inputs share the level 2 cache with two panels.
constexpr int64_t batch_bytes = 320 << 10;
// How far a lone pass, which streams its weights at the speed of memory, looks ahead.
constexpr int64_t stream_distance = 2048;

class Product {
 public:
  Product(const Matrix& matrix, Dtype out, float limit)
      : matrix_(matrix), exact_(out == Dtype::float64), limit_(limit), panel_bytes_(matrix.panel_bytes()) {
    with_operand(matrix, [&]<typename Operand>(Operand) { adopt<Operand>(); });
    const int64_t fitting = batch_bytes / (std::max<int64_t>(lines_, 1) * cache_line);
    batch_rows_ = std::max(fitting / most_tile_rows, int64_t{2}) * most_tile_rows;
  }

  int64_t scratch_bytes() const { return Inputs::size(batch_rows_, lines_) * sizeof(uint32_t); }
  int64_t batches_for(int64_t rows) const { return ceil_div(rows, batch_rows_); }

  // Appends even batches of the rows that meet one matrix of the stack, and returns the new end.
  Batch* cut(int64_t slot, const ProductRow* rows, int64_t count, Batch* batches) const {
    const int64_t tiles = ceil_div(count, tile_rows_), parts = batches_for(count);
    const auto edge = [&](int64_t part) { return std::min(tiles * part / parts * tile_rows_, count); };
    for (int64_t part = 0; part < parts; ++part)
      *batches++ = {matrix_.weights(slot), rows + edge(part), edge(part + 1) - edge(part)};
    return batches;
  }

  void run(std::span<const Batch> batches, Pool& pool) const {
    constexpr int64_t bytes_per_nanosecond = 20, rows_per_pass = 8;
    const int64_t panels = matrix_.panels();
    int64_t passes = 0;
    for (const Batch& batch : batches) passes += ceil_div(batch.size, rows_per_pass);
    pool.share(batches.size() * panels, passes * matrix_.bytes() / bytes_per_nanosecond, [&](Pool::Claims& claims) {
      const Batch* prepared = nullptr;
      for (int64_t item; (item = claims.next()) >= 0;) {
        const Batch& batch = batches[item / panels];
        const Inputs x{reinterpret_cast<uint32_t*>(claims.scratch()), batch.size};
        if (std::exchange(prepared, &batch) != &batch) prepare_(matrix_, batch, x);
        const int64_t after = std::min<int64_t>(item + 1, batches.size() * panels - 1);
        multiply_panel(batch, x, item % panels, batches[after / panels].weights + after % panels * panel_bytes_);
      }
    });
  }

 private:
  using Tile = void (*)(const Stretch&, Inputs, Lookahead&, TileSums&, ExactTotals*);

  template <typename Operand>
  static void prepare(const Matrix& matrix, const Batch& batch, Inputs x) {
    const int64_t inputs = matrix.inputs, block = matrix.block();
    for (int64_t row = 0; row < batch.size; ++row) {
      if constexpr (Operand::quantized) {
        Operand::prepare(batch.rows[row].x, inputs, block, x.from_row(row));
      } else {
        Operand::prepare(batch.rows[row].x, inputs, x.from_row(row));
      }
    }
  }

  template <typename Operand, int... fewer>
  static constexpr Tile tiles_of[] = {multiply_tile<Operand, fewer + 1>...};

  template <typename Operand, int... fewer>
  static const Tile* tiles(std::integer_sequence<int, fewer...>) {
    return tiles_of<Operand, fewer...>;
  }

  template <typename Operand>
  void adopt() {
    int64_t depth;
    if constexpr (Operand::quantized) {
      depth = matrix_.block();
      lines_ = ceil_div(matrix_.inputs, depth);
    } else {
      depth = Operand::depth;
      lines_ = Operand::lines(matrix_.inputs);
    }
    steps_ = ceil_div(matrix_.inputs, depth);
    grain_steps_ = exact_ ? ceil_div(matrix_.grain, depth) : std::max<int64_t>(steps_, 1);
    grains_ = std::max<int64_t>(ceil_div(steps_, grain_steps_), 1);
    groups_ = matrix_.block() / 8;
    prepare_ = prepare<Operand>;
    tile_rows_ = tile_rows<Operand>;
    tile_vectors_ = tile_vectors<Operand>;
    tiles_ = tiles<Operand>(std::make_integer_sequence<int, tile_rows<Operand>>{});
  }

  void multiply_panel(const Batch& batch, Inputs x, int64_t panel, const char* next_weights) const {
    const char* weights = batch.weights + panel * panel_bytes_;
    const int64_t tiles = ceil_div(batch.size, tile_rows_);
    const int64_t passes = tiles * panel_vectors / tile_vectors_(ceil_div(batch.size, tiles));
    // Several passes fetch the next panel between them, so that memory and arithmetic stay busy together.
    Lookahead ahead = passes == 1 ? Lookahead{weights + stream_distance, cache_line}
                                  : Lookahead{next_weights, ceil_div(cache_line, passes)};
    const PanelOutput output(matrix_, panel);
    ExactTotals totals(grains_, limit_);
    alignas(cache_line) TileSums sums;
    for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
      const std::span rows(batch.rows + first, ceil_div(batch.size - first, tiles - tile));
      const auto multiply = [&](int64_t step, int64_t stop, ExactTotals* into) {
        tiles_[rows.size() - 1]({weights, step, stop, grain_steps_, groups_}, x.from_row(first), ahead, sums, into);
      };
      const bool adapted = std::ranges::any_of(rows, [](const ProductRow& row) { return row.adapted.term; });
      const auto sum_grain = [&](int64_t grain) {
        multiply(grain * grain_steps_, std::min((grain + 1) * grain_steps_, steps_), nullptr);
        if (adapted) widen_terms(rows, panel, grain, sums);
      };
      if (!exact_) {
        sum_grain(0);
        output.write(rows, sums);
      } else {
        output.begin(rows, totals);
        if (!adapted) multiply(0, steps_, &totals);
        for (int64_t grain = 0; adapted && grain < grains_; ++grain) {
          sum_grain(grain);
          totals.add(sums, rows.size());
        }
        if (totals.held()) {
          output.write(rows, totals);
        } else {
          for (int64_t grain = 0; grain < grains_; ++grain) {
            sum_grain(grain);
            output.add_grain(rows, sums, totals, limit_, grain == 0);
          }
        }
      }
      first += rows.size();
    }
  }

  const Matrix& matrix_;
  bool exact_;
  float limit_;
  int64_t panel_bytes_, lines_, steps_, grain_steps_, grains_, groups_, tile_rows_, batch_rows_;
  void (*prepare_)(const Matrix&, const Batch&, Inputs);
  int (*tile_vectors_)(int rows);
  const Tile* tiles_;  // by rows less one
};

struct MatmulScratch {
  ProductRow* rows;
  Batch* batches;
  Latents latents;

  MatmulScratch(const Matmul& call, const Product& product, Carver& memory)
      : rows(memory.take<ProductRow>(call.x.heads * call.x.capacity)),
        batches(memory.take<Batch>(call.x.heads * product.batches_for(call.x.capacity))),
        latents(call.terms, call.matrix, call.out.dtype, call.x.heads * call.x.capacity, memory) {}
};

inline void reserve(const Matmul& call, Pool& pool) {
  const Product product(call.matrix, call.out.dtype, call.limit);
  Carver measure;
  MatmulScratch(call, product, measure);
  pool.reserve(product.scratch_bytes(), measure.used());
}

inline void run(const Matmul& call, Pool& pool) {
  const int64_t count = live_rows(call.x, call.out.capacity);
  const Product product(call.matrix, call.out.dtype, call.limit);
  Carver memory(pool.shared_scratch());
  const MatmulScratch scratch(call, product, memory);
  Batch* end = scratch.batches;
  for (int64_t head = 0; head < call.x.heads; ++head) {
    ProductRow* rows = scratch.rows + head * count;
    for (int64_t row = 0; row < count; ++row) {
      const RowTerm term = scratch.latents.term_of(row, head, head * count + row);
      rows[row] = {call.x.at<float>(row, head), call.out.at<char>(row, head), 1, term};
    }
    end = product.cut(head, rows, count, end);
  }
  scratch.latents.compute(std::span(scratch.rows, call.x.heads * count), pool);
  product.run({scratch.batches, end}, pool);
}
