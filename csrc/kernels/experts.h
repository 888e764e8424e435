// Mixtures of experts: choosing them, running them on the rows that chose them, and adding up what they give.

// The index of the largest value, the lowest on a tie, which then leaves the running. NaN marks those that have left.
inline int64_t take_best(float* values, int64_t size) {
  int64_t best = 0;
  while (values[best] != values[best]) ++best;
  for (int64_t i = best + 1; i < size; ++i) best = values[i] > values[best] ? i : best;
  values[best] = not_a_number;
  return best;
}

INLINE float lowest_if_nan(float x) { return x == x ? x : -infinity; }

inline void keep_best_groups(const RouteRows& call, float* choice, float* ranks) {
  const int64_t size = call.logits.width / call.groups;
  for (int64_t group = 0; group < call.groups; ++group) {
    float best = -infinity, second = -infinity;
    for (float value : std::span(choice + group * size, size)) {
      second = std::max(second, std::min(best, value));
      best = std::max(best, value);
    }
    ranks[group] = lowest_if_nan(call.group_best == 1 ? best : best + second);
  }
  for (int64_t kept = 0; kept < call.top_groups; ++kept) take_best(ranks, call.groups);
  for (int64_t group = 0; group < call.groups; ++group)
    if (ranks[group] == ranks[group]) std::fill_n(choice + group * size, size, -infinity);
}

inline void reserve(const RouteRows& call, Pool& pool) { pool.reserve(3 * call.logits.width * sizeof(float)); }

inline void run(const RouteRows& call, Pool& pool) {
  const int64_t rows = live_rows(call.logits, call.ids.capacity, call.weights.capacity);
  const int64_t experts = call.logits.width, k = call.ids.width;
  pool.for_each(rows, rows * experts * k, [&](int64_t row, char* scratch) {
    const float* logits = call.logits.at<float>(row);
    float *scores = reinterpret_cast<float*>(scratch), *choice = scores + experts, *ranks = choice + experts;
    if (call.softmax) {
      const float sum = exponentials(logits, experts, peak(logits, experts).value, 1, scores);
      for (int64_t i = 0; i < experts; ++i) scores[i] /= sum;
    } else {
      for (int64_t i = 0; i < experts; i += lanes)
        store(scores + i, apply(Function::sigmoid, load(logits + i, experts - i)), experts - i);
    }
    bool tainted = false;
    for (int64_t i = 0; i < experts; ++i) {
      const float steered = call.bias ? scores[i] + call.bias[i] : scores[i];
      tainted |= steered != steered;
      choice[i] = lowest_if_nan(steered);
    }
    if (call.top_groups < call.groups) keep_best_groups(call, choice, ranks);

    int32_t* ids = call.ids.at<int32_t>(row);
    float sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += scores[ids[j] = take_best(choice, experts)];
    const float divisor = tainted ? not_a_number : call.renormalize ? sum + 1e-20f : 1;
    for (int64_t j = 0; j < k; ++j) call.weights.at<float>(row)[j] = call.scale * scores[ids[j]] / divisor;
  });
}

struct ExpertsWork {
  // Experts of one matrix have no `inner`, and their only product is the `outer` one.
  std::optional<Product> inner;
  Product outer;
  int64_t held, hidden_stride, choices;
  Latents inner_latents, outer_latents;
  int64_t* edges;  // of each expert's choices, once they are sorted by expert
  ProductRow *inner_rows, *outer_rows;
  Batch* batches;
  float* hidden;

  ExpertsWork(const Experts& call, Carver& memory)
      : outer(call.down ? *call.down : call.up, call.out.parts.dtype, call.limit),
        held(call.out.stop_held - call.out.first_held),
        hidden_stride(call.down ? round_up(call.down->inputs, Inputs::line_words) : 0),
        choices(call.x.capacity * call.out.ids.width),
        inner_latents(call.up_terms, call.up, Dtype::float32, call.down ? choices : 0, memory),
        outer_latents(call.down ? call.down_terms : call.up_terms, call.down ? *call.down : call.up,
                      call.out.parts.dtype, choices, memory) {
    if (call.down) inner.emplace(call.up, Dtype::float32, call.limit);
    edges = memory.take<int64_t>(held + 1);
    inner_rows = memory.take<ProductRow>(choices);
    outer_rows = memory.take<ProductRow>(choices);
    batches = memory.take<Batch>(held + outer.batches_for(choices) + (inner ? inner->batches_for(choices) : 0));
    hidden = memory.take<float>(choices * hidden_stride);
  }

  void multiply(const Product& product, const Latents& latents, ProductRow* rows, Pool& pool) const {
    latents.compute(std::span(rows, edges[held]), pool);
    Batch* end = batches;
    for (int64_t slot = 0; slot < held; ++slot)
      end = product.cut(slot, rows + edges[slot], edges[slot + 1] - edges[slot], end);
    product.run({batches, end}, pool);
  }
};

inline void reserve(const Experts& call, Pool& pool) {
  Carver measure;
  const ExpertsWork work(call, measure);
  pool.reserve(std::max(work.outer.scratch_bytes(), work.inner ? work.inner->scratch_bytes() : 0), measure.used());
}

inline void run(const Experts& call, Pool& pool) {
  const auto& [parts, ids, first_held, stop_held] = call.out;
  const int64_t rows = live_rows(ids, call.x.capacity, call.weights.capacity, parts.capacity);
  Carver memory(pool.shared_scratch());
  const ExpertsWork work(call, memory);
  const auto for_held_choices = [&](const auto& body) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t choice = 0; choice < ids.width; ++choice) {
        const int64_t id = ids.at<int32_t>(row)[choice];
        if (id >= first_held && id < stop_held) body(row, choice, id - first_held);
      }
    }
  };

  // A counting sort. Edge e + 1 starts where expert e's choices begin, and filling them in moves it to their end.
  std::fill_n(work.edges, work.held + 1, 0);
  for_held_choices([&](int64_t, int64_t, int64_t slot) { ++work.edges[slot + 1]; });
  std::exclusive_scan(work.edges + 1, work.edges + 1 + work.held, work.edges + 1, int64_t{0});
  for_held_choices([&](int64_t row, int64_t choice, int64_t slot) {
    const int64_t place = work.edges[slot + 1]++;
    float* hidden = work.hidden + place * work.hidden_stride;
    const float *x = call.x.at<float>(row), weight = call.weights.at<float>(row)[choice];
    work.inner_rows[place] = {x, hidden, 1, work.inner ? work.inner_latents.term_of(row, slot, place) : RowTerm{}};
    work.outer_rows[place] = {work.inner ? hidden : x, parts.at<char>(row, choice), weight,
                              work.outer_latents.term_of(row, slot, place)};
  });
  if (work.inner) work.multiply(*work.inner, work.inner_latents, work.inner_rows, pool);
  work.multiply(work.outer, work.outer_latents, work.outer_rows, pool);
}

template <typename T>
void sum_parts(const Unfinalized& x, int64_t row, const T* plus, T* out) {
  const int64_t width = x.parts.width;
  if (!plus) std::fill_n(out, width, T{0});
  if (plus && plus != out) std::copy_n(plus, width, out);
  for (int64_t choice = 0; choice < x.ids.width; ++choice) {
    const int64_t id = x.ids.at<int32_t>(row)[choice];
    if (id >= x.first_held && id < x.stop_held) add_scaled(x.parts.at<T>(row, choice), width, 1, out);
  }
}

inline void finalize_row(const Unfinalized& x, int64_t row, const void* plus, void* out) {
  if (x.parts.dtype == Dtype::float32)
    return sum_parts(x, row, static_cast<const float*>(plus), static_cast<float*>(out));
  sum_parts(x, row, static_cast<const double*>(plus), static_cast<double*>(out));
}

inline void run(const Finalize& call, Pool& pool) {
  const Rows &parts = call.x.parts, &out = call.out;
  const int64_t rows = live_rows(out, parts.capacity, call.x.ids.capacity, call.plus.capacity);
  for_rows(pool, rows, parts.heads * parts.width, [&](int64_t row) {
    finalize_row(call.x, row, call.has_plus ? call.plus.at<char>(row) : nullptr, out.at<char>(row));
  });
}

inline void run(const IdentityExperts& call, Pool& pool) {
  const Rows &x = call.x, &out = call.out;
  for_rows(pool, live_rows(x, call.ids.capacity, call.weights.capacity, out.capacity), x.width, [&](int64_t row) {
    float weight = 0;
    for (int64_t choice = 0; choice < call.ids.width; ++choice)
      if (call.ids.at<int32_t>(row)[choice] >= call.first_id) weight += call.weights.at<float>(row)[choice];
    const float* values = x.at<float>(row);
    if (out.dtype == Dtype::float32) {
      for (int64_t i = 0; i < x.width; ++i) out.at<float>(row)[i] = values[i] * weight;
    } else {
      for (int64_t i = 0; i < x.width; ++i) out.at<double>(row)[i] = on_grid(values[i] * weight, call.limit);
    }
  });
}
