// Paged causal attention, with an online softmax over tiles of keys.
//
// Tiles begin at absolute multiples of 64 positions, every query keeps its own running maximum, and a tile that lies
// beyond a query changes nothing in it. So a query's bits do not depend on which others share its work.
// Sparse attention runs the same tiles over a row's list of selected keys.
//
// Queries are multiplied by scale * log2(e) first, so scores and peaks are exponents of two.

constexpr int64_t key_tile = 64, tile_pages = key_tile / page_tokens;
constexpr int attention_vectors = registers >= 32 ? 4 : 2;
constexpr int attention_rows = sum_registers / attention_vectors;
constexpr int64_t bundle_queries = 48;
// A score may pass its query's peak by this much before the peak follows, so that sums are seldom rescaled.
constexpr float peak_slack = 6;

// One item of work: some adjacent rows of one sequence, and some of the query heads that read one cache head.
struct Bundle {
  int32_t first_row, rows, first_head, heads;
};

struct BundleScratch {
  int64_t sums_stride;
  Range* keys_seen;
  uint32_t *queries, *chances;
  float *scaled_query, *peaks, *sums;
  Total* totals;
  char* values;          // one tile's, where they must first be taken out of the keys
  char* gathered_pages;  // one tile's, of selected keys

  BundleScratch(const Cache& cache, Carver& memory)
      : sums_stride(round_up(cache.value_width, attention_vectors * lanes)),
        keys_seen(memory.take<Range>(bundle_queries)),
        queries(memory.take<uint32_t>(Inputs::size(bundle_queries, Float32::lines(cache.key_width)))),
        chances(memory.take<uint32_t>(Inputs::size(attention_rows, Float32::lines(key_tile)))),
        scaled_query(memory.take<float>(cache.key_width)),
        peaks(memory.take<float>(bundle_queries)),
        sums(memory.take<float>(bundle_queries * sums_stride)),
        totals(memory.take<Total>(bundle_queries)),
        values(memory.take<char>(key_tile * cache.value_width * sizeof(float) + cache_line)),
        gathered_pages(memory.take<char>(tile_pages * cache.head_bytes())) {}
};

template <typename Operand>
class Attention : BundleScratch {
 public:
  Attention(const Attend& call, const Bundle& bundle, Carver memory)
      : BundleScratch(call.cache, memory),
        call_(call),
        cache_(call.cache),
        sequence_(call.context, bundle.first_row, call.cache),
        bundle_(bundle),
        size_(bundle.rows * bundle.heads),
        head_(call.cache_head[bundle.first_head]) {}

  void run() {
    const auto [first_key, keys] = begin();
    const int64_t first_tile = first_key / key_tile * key_tile;
    if (keys > 0) aim_at_tile(first_tile, keys);
    for (int64_t start = first_tile; start < keys; start += key_tile) {
      open_tile(start, keys);
      const int64_t groups = ceil_div(size_, attention_rows);
      for (int64_t group = 0, first = 0; group < groups; ++group) {
        const int64_t count = ceil_div(size_ - first, groups - group);
        with_constant<attention_rows>(count, [&](auto rows) { attend<rows>(first, start); });
        first += count;
      }
    }
    end();
  }

 private:
  static constexpr int depth = Operand::depth, page_steps = page_tokens / depth;
  static constexpr int series_degree = Operand::rounds_inputs ? 4 : 7;

  int64_t row_of(int64_t query) const { return bundle_.first_row + query / bundle_.heads; }
  int64_t head_of(int64_t query) const { return bundle_.first_head + query % bundle_.heads; }

  const int32_t* selected() const { return call_.selected.at<int32_t>(bundle_.first_row, head_); }

  Range keys_of(int64_t row) const {
    const int64_t tokens = Sequence(call_.context, row, cache_).tokens;
    if (!call_.sparse || tokens == 0) return {std::max<int64_t>(tokens - call_.window, 0), tokens};
    return {0, std::find(selected(), selected() + call_.selected.width, -1) - selected()};
  }

  // Returns the keys that any of the queries sees.
  Range begin() {
    Range all = keys_of(bundle_.first_row);
    const float scale = call_.scale * std::numbers::log2e_v<float>;
    for (int64_t query = 0; query < size_; ++query) {
      const float* x = call_.queries.at<float>(row_of(query), head_of(query));
      for (int64_t i = 0, width = cache_.key_width; i < width; i += lanes)
        store(scaled_query + i, load(x + i, width - i) * scale);
      Operand::prepare(scaled_query, cache_.key_width, Inputs{queries, size_}.from_row(query));
      keys_seen[query] = query % bundle_.heads ? keys_seen[query - 1] : keys_of(row_of(query));
      all = {std::min(all.start, keys_seen[query].start), std::max(all.stop, keys_seen[query].stop)};
      peaks[query] = std::numeric_limits<float>::lowest();  // finite, so that a tile of masked keys adds zeros
      totals[query] = {};
      if (call_.sinks) {
        peaks[query] = call_.sinks[head_of(query)] * std::numbers::log2e_v<float>;
        totals[query].parts[0][0] = 1;
      }
    }
    std::fill_n(sums, size_ * sums_stride, 0.0f);
    return all;
  }

  // The head's part of the page that holds a key. Past the last key it is that key's, whose scores are then masked.
  const char* page_of(int64_t key, int64_t keys) const {
    key = std::min(key, keys - 1);
    return cache_.values(sequence_.page(call_.sparse ? selected()[key] : key), head_);
  }

  // Between two steps the weights push the cache out to memory, and a page is too short for the CPU to see a stream
  // in it. So each tile asks for the next one's lines as it works, and only the first is waited for.
  void aim_at_tile(int64_t start, int64_t keys) {
    for (int64_t i = 0; i < tile_pages; ++i) next_[i] = page_of(start + i * page_tokens, keys);
    unfetched_bytes_ = start < keys ? cache_.head_bytes() : 0;
  }

  INLINE void fetch_lines(int64_t& unfetched_bytes) const {
    if (unfetched_bytes <= 0) return;
    unfetched_bytes -= cache_line;
    UNROLLED for (const char* page : next_) __builtin_prefetch(page + unfetched_bytes);
  }

  void open_tile(int64_t start, int64_t keys) {
    while (unfetched_bytes_ > 0) fetch_lines(unfetched_bytes_);
    for (int64_t i = 0; i < tile_pages; ++i) {
      const int64_t key = start + i * page_tokens;
      const char* page = next_[i];
      if (call_.sparse && key < keys) {
        const std::span listed(selected() + key, std::min(page_tokens, keys - key));
        page = gather<Operand>(cache_, sequence_, head_, listed, gathered_pages + i * cache_.head_bytes());
      }
      keys_[i] = page + cache_.values_bytes();
      values_[i] = page;
      if (cache_.values_in_keys && key < keys) {
        char* const own = values + i * page_tokens * cache_.value_width * float_bytes(Operand::format);
        values_from_keys<Operand::format>(keys_[i], cache_.value_width, own);
        values_[i] = own;
      }
    }
    aim_at_tile(start + key_tile, keys);
  }

  // Takes `rows` queries through the open tile.
  template <int rows>
  void attend(int64_t first, int64_t start) {
    Range seen[rows], shared{0, key_tile / depth};  // the second in whole steps
    int64_t most = 0;
    for (int r = 0; r < rows; ++r) {
      const auto within = [start](int64_t key) { return std::clamp<int64_t>(key - start, 0, key_tile); };
      seen[r] = {within(keys_seen[first + r].start), within(keys_seen[first + r].stop)};
      shared = {std::max(shared.start, ceil_div(seen[r].start, depth)), std::min(shared.stop, seen[r].stop / depth)};
      if (seen[r].start < seen[r].stop) most = std::max(most, seen[r].stop);
    }
    if (most == 0) return;

    alignas(cache_line) float scores[rows][key_tile];
    score<rows>(first, most, scores[0]);
    const Inputs chance_rows{chances, attention_rows};
    soften(first, seen, scores[0]);

    // A value that a query does not see may be NaN, which no weight of zero would hide. So the queries go together
    // only where all of them see, and each goes alone before and after.
    const auto alone = [&](int r, int64_t from, int64_t to) {
      if (from < to) add_tokens(first + r, chance_rows.from_row(r), from, to);
    };
    if (shared.start >= shared.stop) {
      for (int r = 0; r < rows; ++r) alone(r, seen[r].start, seen[r].stop);
      return;
    }
    for (int r = 0; r < rows; ++r) alone(r, seen[r].start, shared.start * depth);
    add_values<rows>(first, chance_rows, shared.start, shared.stop);
    for (int r = 0; r < rows; ++r) alone(r, shared.stop * depth, seen[r].stop);
  }

  void add_tokens(int64_t query, Inputs x, int64_t from, int64_t to) {
    if (from % depth) add_half_step(query, x, from++);
    if (from / depth < to / depth) add_values<1>(query, x, from / depth, to / depth);
    if (to % depth) add_half_step(query, x, to - 1);
  }

  template <int rows>
  void score(int64_t first, int64_t keys, float* scores) {
    const Inputs x = Inputs{queries, size_}.from_row(first);
    const int64_t steps = cache_.key_width / depth;
    int64_t unfetched_bytes = unfetched_bytes_;
    for (int64_t key = 0; key < keys; key += attention_vectors * lanes) {
      const char* columns[attention_vectors];
      UNROLLED for (int v = 0; v < attention_vectors; ++v) {
        const int64_t token = key + v * lanes;
        columns[v] = keys_[token / page_tokens] + token % page_tokens * Operand::column_bytes;
      }
      Vec products[rows][attention_vectors] = {};
      for (int64_t step = 0; step < steps; ++step) {
        fetch_lines(unfetched_bytes);
        const int64_t offset = step * page_tokens * Operand::column_bytes;
        multiply_step<Operand>(products, x.word(step * Operand::parts), [&](int v) { return columns[v] + offset; });
      }
      store_sums(products, scores + key, key_tile);
    }
    unfetched_bytes_ = unfetched_bytes;
  }

  // Turns the scores of some queries into chances, each relative to its query's peak.
  [[gnu::noinline]] void soften(int64_t first, std::span<const Range> seen, float* scores) {
    for (size_t r = 0; r < seen.size(); ++r)
      soften(first + r, seen[r], scores + r * key_tile, Inputs{chances, attention_rows}.from_row(r));
  }

  INLINE void soften(int64_t query, Range seen, float* scores, Inputs out) {
    constexpr int vectors = key_tile / lanes;
    Vec masked[vectors], best = splat(-infinity);
    UNROLLED for (int v = 0; v < vectors; ++v) {
      masked[v] = load(scores + v * lanes);
      if (seen.stop - seen.start < key_tile)
        masked[v] =
            first_lanes(seen.stop - v * lanes) & ~first_lanes(seen.start - v * lanes) ? masked[v] : splat(-infinity);
      best = larger(masked[v], best);
    }
    if (const float peak = fold(best, larger)[0]; peak > peaks[query] + peak_slack) raise_peak(query, peak);
    const float peak = peaks[query];
    Total total = totals[query];
    UNROLLED for (int v = 0; v < vectors; ++v) {
      const Vec chance = exp2<series_degree>(masked[v] - peak);
      total.parts[v % Total::vectors] += chance;
      store(scores + v * lanes, chance);
    }
    totals[query] = total;
    Operand::prepare(scores, key_tile, out);
  }

  // Rescales what the query has gathered so far.
  INLINE void raise_peak(int64_t query, float peak) {
    const Vec fade = exp2<7>(splat(std::exchange(peaks[query], peak) - peak));
    for (Vec& part : totals[query].parts) part *= fade;
    float* gathered = sums + query * sums_stride;
    for (int64_t i = 0, width = sums_stride; i < width; i += lanes) store(gathered + i, load(gathered + i) * fade);
  }

  const char* value_step(uint64_t step) const {
    return values_[step / page_steps] + step % page_steps * cache_.value_width * Operand::column_bytes;
  }

  template <int rows>
  void add_values(int64_t first, Inputs x, int64_t first_step, int64_t stop_step) {
    const int64_t width = cache_.value_width;
    int64_t unfetched_bytes = unfetched_bytes_;
    for (int64_t column = 0; column < width; column += attention_vectors * lanes) {
      // Vectors wholly past the width repeat the first, so as to stay within the page. Nobody reads their sums.
      int64_t offsets[attention_vectors];
      UNROLLED for (int v = 0; v < attention_vectors; ++v) {
        offsets[v] = (column + v * lanes < width ? column + v * lanes : 0) * Operand::column_bytes;
      }
      float* gathered = sums + first * sums_stride + column;
      Vec products[rows][attention_vectors];
      UNROLLED for (int r = 0; r < rows; ++r) {
        UNROLLED for (int v = 0; v < attention_vectors; ++v) {
          products[r][v] = load(gathered + r * sums_stride + v * lanes);
        }
      }
      for (int64_t step = first_step; step < stop_step; ++step) {
        fetch_lines(unfetched_bytes);
        const char* values = value_step(step);
        multiply_step<Operand>(products, x.word(step * Operand::parts), [&](int v) { return values + offsets[v]; });
      }
      store_sums(products, gathered, sums_stride);
    }
    unfetched_bytes_ = unfetched_bytes;
  }

  // One token of a bfloat16 pair, when the query does not see the other.
  void add_half_step(int64_t query, Inputs x, int64_t token) {
    float* gathered = sums + query * sums_stride;
    const char* pair = Operand::parts == 1 ? reinterpret_cast<const char*>(x.word(token / 2)) : nullptr;
    const Vec chance =
        pair ? splat(read_float(Format::bfloat16, pair + token % 2 * 2)) : Vec(splat_word(*x.word(token)));
    for (int64_t i = 0; i < cache_.value_width; i += lanes) {
      const Vec value = Vec(Bfloat16::weights(value_step(token / 2) + i * Bfloat16::column_bytes, token % 2));
      store(gathered + i, fma(value, chance, load(gathered + i)));
    }
  }

  void end() const {
    const int64_t width = cache_.value_width;
    for (int64_t query = 0; query < size_; ++query) {
      float* out = call_.out.at<float>(row_of(query), head_of(query));
      const bool sees_keys = keys_seen[query].start < keys_seen[query].stop;  // a sink alone would give zeros
      const float inverse = sees_keys ? 1 / totals[query].sum() : not_a_number;
      for (int64_t i = 0; i < width; i += lanes)
        store(out + i, load(sums + query * sums_stride + i) * inverse, width - i);
    }
  }

  const Attend& call_;
  const Cache& cache_;
  Sequence sequence_;
  Bundle bundle_;
  int64_t size_, head_, unfetched_bytes_ = 0;
  const char *keys_[tile_pages], *values_[tile_pages], *next_[tile_pages];
};

inline void reserve(const Attend& call, Pool& pool) {
  Carver measure;
  BundleScratch(call.cache, measure);
  pool.reserve(measure.used(), call.queries.capacity * call.queries.heads * sizeof(Bundle));
}

inline void run(const Attend& call, Pool& pool) {
  const int32_t rows = live_rows(call.queries, call.out.capacity, call.selected.capacity, call.context.rows());
  const Integers& first_page = call.context.first_page;
  const int32_t heads = call.queries.heads;
  Bundle* const bundles = reinterpret_cast<Bundle*>(pool.shared_scratch());
  // Fewer queries in a bundle read the keys more often, which is still better than idle threads.
  const int64_t most = std::min(bundle_queries, ceil_div(int64_t{rows} * heads, pool.threads()));
  int64_t count = 0, keys = 0;
  for (int32_t head = 0, sharing; head < heads; head += sharing) {
    sharing = 1;
    while (head + sharing < heads && sharing < most && call.cache_head[head + sharing] == call.cache_head[head])
      ++sharing;
    for (int32_t row = 0, run; row < rows; row += run) {
      run = 1;
      while (!call.sparse && row + run < rows && (run + 1) * sharing <= most &&
             first_page[row + run] == first_page[row])
        ++run;
      bundles[count++] = {row, run, head, sharing};
      keys += std::max<int64_t>(call.context.positions[row], key_tile) * run;
    }
  }
  constexpr int64_t elements_per_nanosecond = 8;
  const int64_t nanoseconds = keys * (call.cache.key_width + call.cache.value_width) / elements_per_nanosecond;
  with_float_operand(call.cache.format, call.cache.rounds_inputs, [&]<typename Operand>(Operand) {
    pool.for_each(count, nanoseconds,
                  [&](int64_t item, char* scratch) { Attention<Operand>(call, bundles[item], Carver(scratch)).run(); });
  });
}
