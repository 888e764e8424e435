// Sparse attention's indexer: its keys' norm and pooling, and the choice of tokens.

inline void run(const LayerNorm& call, Pool& pool) {
  const int64_t width = call.x.width;
  for_rows(pool, call.x.live(), 16 * width, [&](int64_t row) {
    float* x = call.x.at<float>(row);
    const float mean = std::accumulate(x, x + width, 0.0f) / width;
    for (int64_t i = 0; i < width; ++i) x[i] -= mean;
    rms_norm(x, width, call.weight, call.eps, x);
    for (int64_t i = 0; i < width; ++i) x[i] += call.bias[i];
  });
}

inline void run(const PoolKeys& call, Pool& pool) {
  const Cache& cache = call.cache;
  const int64_t width = call.out.width;
  for_rows(pool, live_rows(call.out, call.context.rows()), 32 * width, [&](int64_t row) {
    const Sequence sequence(call.context, row, cache);
    float* const out = call.out.at<float>(row);
    std::fill_n(out, width, 0.0f);
    if (sequence.tokens == 0 || sequence.tokens % call.block) return;
    for (int64_t i = 0; i < width; i += lanes) {
      const auto columns = [&](int64_t token, int64_t first) {
        const int64_t position = sequence.tokens - call.block + token;
        const char* keys = cache.keys(sequence.page(position), 0);
        Vec x{};
        for (int64_t j = 0; j < std::min<int64_t>(lanes, width - i); ++j)
          x[j] = read_float(cache.format, keys + float_offset(cache.format, page_tokens, first + j, position % page_tokens));
        return x;
      };
      const auto gates = [&](int64_t token) {
        return columns(token, width + i) + load(call.bias + token * width + i, width - i);
      };
      Vec peak = splat(-infinity), total{}, sum{};
      for (int64_t token = 0; token < call.block; ++token) peak = larger(gates(token), peak);
      for (int64_t token = 0; token < call.block; ++token) {
        const Vec chance = exp(gates(token) - peak);
        total += chance;
        sum = fma(chance, columns(token, i), sum);
      }
      store(out + i, sum / total, width - i);
    }
  });
}

// Keeps the best `size` of the units that it is offered.
class Shortlist {
 public:
  Shortlist(uint64_t* memory, int64_t size) : entries_(memory), size_(size) {}

  // An entry orders as its score does, and among equals puts the lower unit first.
  void offer(float score, int64_t unit) {
    const uint32_t bits = std::bit_cast<uint32_t>(score + 0.0f);
    const uint64_t entry = uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~uint32_t(unit);
    if (entry <= bar_) return;
    entries_[count_++] = entry;
    if (count_ == 2 * size_) trim();
  }

  std::span<uint64_t> ascending_units() {
    if (count_ > size_) trim();
    for (int64_t i = 0; i < count_; ++i) entries_[i] = ~uint32_t(entries_[i]);
    std::sort(entries_, entries_ + count_);
    return {entries_, size_t(count_)};
  }

 private:
  void trim() {
    std::nth_element(entries_, entries_ + size_ - 1, entries_ + count_, std::greater{});
    bar_ = entries_[size_ - 1];
    count_ = size_;
  }

  uint64_t* entries_;
  int64_t size_, count_ = 0;
  uint64_t bar_ = 0;
};

struct SelectScratch {
  uint64_t* entries;
  uint32_t* queries;
  char* page;

  SelectScratch(const Select& call, Carver& memory)
      : entries(memory.take<uint64_t>(2 * call.units)),
        queries(memory.take<uint32_t>(Inputs::size(call.queries.heads, Float32::lines(call.cache.key_width)))),
        page(memory.take<char>(call.cache.head_bytes())) {}
};

// Makes one list of one row. Tokens lie in the lanes, so no sum depends on the vector width.
template <typename Operand>
class Selector : SelectScratch {
 public:
  Selector(const Select& call, int64_t row, int64_t list, Carver memory)
      : SelectScratch(call, memory),
        call_(call),
        sequence_(call.context, row, call.cache),
        row_(row),
        list_(list),
        heads_(call.weighted ? call.queries.heads : 1),
        candidates_(call.weighted ? sequence_.tokens / call.block : ceil_div(sequence_.tokens, call.block)),
        best_(entries, call.units) {}

  void run() {
    int32_t* out = call_.out.at<int32_t>(row_, list_);
    int32_t* const end = out + call_.out.width;
    int64_t rest = 0;  // every token from here on is listed
    if (candidates_ > call_.units) {
      for (int64_t head = 0; head < heads_; ++head)
        Operand::prepare(call_.queries.at<float>(row_, list_ + head), call_.cache.key_width, inputs().from_row(head));
      call_.weighted ? offer_by_last_key() : offer_by_best_key();
      if (!finite_) return std::fill(out, end, -1);  // which `Attend` answers with NaN
      for (const int64_t unit : best_.ascending_units()) out = list(unit * call_.block, (unit + 1) * call_.block, out);
      rest = candidates_ * call_.block;
    }
    std::fill(list(rest, sequence_.tokens, out), end, -1);
  }

 private:
  static constexpr int vectors = page_tokens / lanes, heads_at_once = std::min(8, sum_registers / vectors);

  Inputs inputs() const { return {queries, heads_}; }

  int32_t* list(int64_t start, int64_t stop, int32_t* out) const {
    for (int64_t token = start; token < std::min(stop, sequence_.tokens); ++token) *out++ = token;
    return out;
  }

  void offer(float score, int64_t unit) { best_.offer(unit >= candidates_ - call_.local ? infinity : score, unit); }

  void offer_by_last_key() {
    for (int64_t first = 0; first < candidates_; first += page_tokens) {
      const int64_t count = std::min(page_tokens, candidates_ - first);
      int32_t positions[page_tokens];
      for (int64_t i = 0; i < count; ++i) positions[i] = (first + i + 1) * call_.block - 1;
      const auto scores = score(gather<Operand>(call_.cache, sequence_, 0, {positions, size_t(count)}, page));
      for (int64_t i = 0; i < count; ++i) {
        finite_ &= std::isfinite(scores[i]);
        offer(scores[i], first + i);
      }
    }
  }

  void offer_by_best_key() {
    float peak = -infinity;
    for (int64_t first = 0; first < sequence_.tokens; first += page_tokens) {
      const auto scores = score(call_.cache.values(sequence_.page(first), 0));
      for (int64_t token = first; token < std::min(first + page_tokens, sequence_.tokens); ++token) {
        finite_ &= std::isfinite(scores[token - first]);
        peak = std::max(peak, scores[token - first]);
        if ((token + 1) % call_.block == 0 || token + 1 == sequence_.tokens)
          offer(std::exchange(peak, -infinity), token / call_.block);
      }
    }
  }

  std::array<float, page_tokens> score(const char* head_of_page) const {
    const char* const keys = head_of_page + call_.cache.values_bytes();
    Vec totals[1][vectors] = {};
    for (int64_t head = 0; head < heads_; head += heads_at_once)
      with_constant<heads_at_once>(heads_ - head, [&](auto rows) { add_heads<rows>(head, keys, totals[0]); });
    std::array<float, page_tokens> scores;
    store_sums(totals, scores.data(), 0);
    return scores;
  }

  template <int rows>
  void add_heads(int64_t first, const char* keys, Vec* totals) const {
    const Inputs x = inputs().from_row(first);
    Vec products[rows][vectors] = {};
    for (int64_t step = 0; step < call_.cache.key_width / Operand::depth; ++step) {
      multiply_step<Operand>(products, x.word(step * Operand::parts),
                             [&](int v) { return keys + (step * page_tokens + v * lanes) * Operand::column_bytes; });
    }
    UNROLLED for (int r = 0; r < rows; ++r) {
      UNROLLED for (int v = 0; v < vectors; ++v) {
        const Vec product = products[r][v];
        totals[v] = call_.weighted ? fma(product < 0.0f ? Vec{} : product, splat(call_.weights.at<float>(row_)[first + r]), totals[v])
                                   : product;
      }
    }
  }

  const Select& call_;
  Sequence sequence_;
  int64_t row_, list_, heads_, candidates_;
  Shortlist best_;
  bool finite_ = true;  // of every score so far
};

inline void reserve(const Select& call, Pool& pool) {
  Carver measure;
  SelectScratch(call, measure);
  pool.reserve(measure.used());
}

inline void run(const Select& call, Pool& pool) {
  const int64_t rows = live_rows(call.queries, call.weights.capacity, call.out.capacity, call.context.rows());
  const int64_t lists = call.out.heads;
  with_float_operand(call.cache.format, call.cache.rounds_inputs, [&]<typename Operand>(Operand) {
    pool.for_each(rows * lists, rows * lists * call.out.width, [&](int64_t item, char* scratch) {
      Selector<Operand>(call, item / lists, item % lists, Carver(scratch)).run();
    });
  });
}
