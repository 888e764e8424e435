// Adapters' low-rank terms. Before a product runs, each adapted row is narrowed to a few latents. Every tile then
// widens them into its sums, ahead of scale and activation. In an exact sum each grain has latents of its own, and
// so stays a function of its own inputs alone.

// One product row's share in a term.
struct RowTerm {
  const Term* term = nullptr;
  int64_t slot = 0;
  float* latents = nullptr;

  bool like(const RowTerm& other) const { return term == other.term && slot == other.slot; }
  float* of_grain(int64_t grain) const { return latents + grain * term->lora_a.panels() * panel_columns; }
};

constexpr int term_rows = std::max(sum_registers / 2 / panel_vectors, 1);

// sums[r] += x(r)[first:stop] @ panel[first:stop], with the inputs in order.
template <typename Operand, int rows, typename RowInputs>
void add_panel(const char* panel, int64_t first, int64_t stop, const RowInputs& x, float (*sums)[panel_columns]) {
  constexpr int64_t step_bytes = panel_columns * Operand::column_bytes, vector_bytes = lanes * Operand::column_bytes;
  constexpr int64_t ahead = 2048;
  const float* inputs[rows];
  Vec y[rows][panel_vectors];
  UNROLLED for (int r = 0; r < rows; ++r) {
    inputs[r] = x(r);
    UNROLLED for (int v = 0; v < panel_vectors; ++v) y[r][v] = load(sums[r] + v * lanes);
  }
  for (int64_t step = first / Operand::depth; step * Operand::depth < stop; ++step) {
    const char* weights = panel + step * step_bytes;
    UNROLLED for (int64_t line = 0; line < step_bytes; line += cache_line) __builtin_prefetch(weights + ahead + line);
    UNROLLED for (int part = 0; part < Operand::parts; ++part) {
      const int64_t i = step * Operand::depth + part;
      if (i < first || i >= stop) continue;
      UNROLLED for (int v = 0; v < panel_vectors; ++v) {
        const Vec w = Vec(Operand::weights(weights + v * vector_bytes, part));
        UNROLLED for (int r = 0; r < rows; ++r) y[r][v] = fma(w, splat(inputs[r][i]), y[r][v]);
      }
    }
  }
  store_sums(y, sums[0], panel_columns);
}

// Calls body(first, count) for each run of adapted rows, up to `term_rows` of them, that meet the same matrices.
template <typename Row, typename Body>
void for_like_rows(std::span<const Row> rows, const Body& body) {
  for (int64_t first = 0, stop; first < std::ssize(rows); first = stop) {
    const int64_t most = std::min<int64_t>(first + term_rows, rows.size());
    for (stop = first + 1; stop < most && rows[stop].adapted.like(rows[first].adapted);) ++stop;
    if (rows[first].adapted.term) body(first, stop - first);
  }
}

template <typename RowInputs>
void add_factor(const Matrix& factor, int64_t slot, int64_t panel, Range inputs, int64_t rows, const RowInputs& x,
                float (*sums)[panel_columns]) {
  const char* weights = factor.weights(slot) + panel * factor.panel_bytes();
  with_constant<term_rows>(rows, [&](auto count) {
    if (factor.format == Format::float32) return add_panel<Float32, count>(weights, inputs.start, inputs.stop, x, sums);
    add_panel<Bfloat16, count>(weights, inputs.start, inputs.stop, x, sums);
  });
}

// Adds one grain's terms to one panel of a tile's sums.
template <typename Row>
void widen_terms(std::span<const Row> rows, int64_t panel, int64_t grain, TileSums& sums) {
  for_like_rows(rows, [&](int64_t first, int64_t count) {
    const RowTerm& like = rows[first].adapted;
    const auto latents = [&](int r) { return rows[first + r].adapted.of_grain(grain); };
    add_factor(like.term->lora_b, like.slot, panel, {0, like.term->lora_b.inputs}, count, latents, sums + first);
  });
}

// The latents of all the rows of one product.
class Latents {
 public:
  Latents(const Terms& terms, const Matrix& matrix, Dtype out, int64_t rows, Carver& memory)
      : terms_(terms),
        exact_(out == Dtype::float64),
        inputs_(matrix.inputs),
        grain_(matrix.grain),
        grains_(std::max<int64_t>(ceil_div(inputs_, grain_), 1)) {
    for (const std::optional<Term>& term : terms.of_adapter)
      if (term) panels_ = std::max(panels_, term->lora_a.panels());
    values_ = memory.take<float>(rows * grains_ * panels_ * panel_columns);
  }

  // For the product's row number `place`, which comes from `row` of the call and meets matrix `slot` of the stack.
  RowTerm term_of(int64_t row, int64_t slot, int64_t place) const {
    return {terms_.of(row), slot, values_ + place * grains_ * panels_ * panel_columns};
  }

  // The rows come ordered by slot, and leave ordered by adapter within each, so that like rows share their loads.
  template <typename Row>
  void compute(std::span<Row> rows, Pool& pool) const {
    constexpr int64_t bytes_per_nanosecond = 10;
    if (panels_ == 0 || std::ranges::none_of(rows, [](const Row& row) { return row.adapted.term; })) return;
    std::ranges::sort(rows, {}, [](const Row& row) { return std::tuple(row.adapted.slot, row.adapted.term, row.x); });
    int64_t bytes = 0;
    for_like_rows<Row>(rows, [&](int64_t first, int64_t) { bytes += rows[first].adapted.term->lora_a.bytes(); });
    const int64_t each = panels_ * grains_, tiles = ceil_div(rows.size(), term_rows);
    pool.for_each(tiles * each, bytes / bytes_per_nanosecond, [&](int64_t item, char*) {
      const std::span rest = rows.subspan(item / each * term_rows);
      narrow<Row>(rest.first(std::min<size_t>(term_rows, rest.size())), item % each / grains_, item % grains_);
    });
    if (!exact_) for_rows(pool, rows.size(), each * panel_columns, [&](int64_t row) { join(rows[row].adapted); });
  }

 private:
  template <typename Row>
  void narrow(std::span<const Row> rows, int64_t panel, int64_t grain) const {
    const Range inputs{grain * grain_, std::min((grain + 1) * grain_, inputs_)};
    for_like_rows(rows, [&](int64_t first, int64_t count) {
      const RowTerm& like = rows[first].adapted;
      if (panel >= like.term->lora_a.panels()) return;
      alignas(cache_line) float sums[term_rows][panel_columns] = {};
      add_factor(like.term->lora_a, like.slot, panel, inputs, count, [&](int r) { return rows[first + r].x; }, sums);
      for (int64_t r = 0; r < count; ++r)
        std::copy_n(sums[r], panel_columns, rows[first + r].adapted.of_grain(grain) + panel * panel_columns);
    });
  }

  // Outside an exact sum, grains only let threads share one row's narrowing, and the first takes in the others.
  void join(const RowTerm& row) const {
    for (int64_t grain = 1; row.term && grain < grains_; ++grain)
      add_scaled(row.of_grain(grain), row.term->lora_a.outputs, 1, row.latents);
  }

  const Terms& terms_;
  bool exact_;
  int64_t inputs_, grain_, grains_, panels_ = 0;
  float* values_;
};
