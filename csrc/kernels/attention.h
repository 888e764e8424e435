// Paged causal attention, with an online softmax over tiles of keys.
//
// Key tiles begin at absolute multiples of 64 positions, every query keeps its own running maximum, and a tile that
// lies beyond a query changes nothing in it. So a query's bits do not depend on which others share its work. Sparse
// attention runs the same tiles over a row's list of selected keys.
//
// Queries are multiplied by scale * log2(e) first, so scores and their maxima are exponents of two.
//
// An int8 cache's codes are multiplied as they are. The keys' scales then go on the scores, and the values' scales go
// on the probabilities, one block of components at a time.
#pragma once

#include <limits>
#include <numbers>
#include <span>
#include <vector>

#include "kernels/gemm/operands.h"
#include "kernels/gemm/tiles.h"
#include "kernels/kernel.h"
#include "kernels/kv_cache/gather.h"
#include "kernels/kv_cache/int8.h"

namespace seamline {

struct Attend {
  Rows queries, out;
  Cache cache;
  std::vector<int64_t> cache_head;
  Context context;
  int64_t window;
  bool sparse;
  Rows selected;  // unused unless it is sparse
  float scale;
  const float* sinks;  // or null

  static constexpr char name[] = "attend";
  static Attend bind(KernelReader& r, Object queries, Object pages, std::vector<int64_t> cache_head, Object context,
                     float scale, Object out, Object sinks) {
    const Cache cache = r.cache(pages);
    const int64_t heads = cache_head.size();
    for (int64_t head : cache_head) r.require(head >= 0 && head < cache.heads, "only heads that the cache has");
    const Rows from = r.shaped(r.activations(queries), heads, cache.key_width);

    const bool windowed = !context.attr("window").is_none();
    const bool sparse = !context.attr("selected").is_none();
    const int64_t window = windowed ? context.field<int32_t>("window") : std::numeric_limits<int32_t>::max();
    const Rows selected = sparse ? r.rows(context.attr("selected"), Dtype::int32) : from;
    r.require(window > 0 && !(windowed && sparse), "a window of at least one token, or a selection, but not both");
    r.require(!sparse || selected.heads == cache.heads, "a selection for each head of the cache");
    return {
        .queries = from,
        .out = r.shaped(r.activations(out), heads, cache.value_width),
        .cache = cache,
        .cache_head = std::move(cache_head),
        .context = r.context(context),
        .window = window,
        .sparse = sparse,
        .selected = selected,
        .scale = scale,
        .sinks = r.optional_floats(sinks, heads),
    };
  }
};

constexpr KernelList<Attend> attention_kernels;

}  // namespace seamline

ISA_BEGIN

constexpr int64_t key_tile = 64;
constexpr int64_t tile_pages = key_tile / page_tokens;
// The shape of the register tile.
constexpr int attention_vectors = registers >= 32 ? 4 : 2;
constexpr int attention_rows = sum_registers / attention_vectors;
constexpr int64_t max_tile_queries = 48;
// A score may pass its query's running maximum by this much before that follows, so that sums are seldom rescaled.
constexpr float max_slack = 6;

// One item of work: some adjacent rows of one sequence, and some of the query heads that read one cache head.
struct QueryTile {
  int32_t first_row, rows, first_head, heads;
};

struct AttentionScratch {
  int64_t sums_stride;
  Range* visible_keys;
  uint32_t *queries, *probs, *scaled_probs;  // all as PreparedInputs
  float* scaled_query;
  float* maxima;         // each query's running maximum,
  float* sums;           // its weighted values so far,
  LaneSum* totals;       // and its softmax's denominator
  char* values;          // one tile's, where they must first be taken out of the keys
  char* gathered_pages;  // one tile's, of selected keys

  AttentionScratch(const Cache& cache, BumpAllocator& memory)
      : sums_stride(round_up(cache.value_width, attention_vectors * lanes)),
        visible_keys(memory.allocate<Range>(max_tile_queries)),
        queries(memory.allocate<uint32_t>(PreparedInputs::size(max_tile_queries, Float32::lines(cache.key_width)))),
        probs(memory.allocate<uint32_t>(PreparedInputs::size(attention_rows, Float32::lines(key_tile)))),
        scaled_probs(memory.allocate<uint32_t>(PreparedInputs::size(attention_rows, Float32::lines(key_tile)))),
        scaled_query(memory.allocate<float>(cache.key_width)),
        maxima(memory.allocate<float>(max_tile_queries)),
        sums(memory.allocate<float>(max_tile_queries * sums_stride)),
        totals(memory.allocate<LaneSum>(max_tile_queries)),
        values(memory.allocate<char>(key_tile * cache.value_width * sizeof(float) + cache_line)),
        gathered_pages(memory.allocate<char>(tile_pages * cache.head_bytes())) {}
};

// Takes one query tile through all of its keys.
template <typename Operand>
class Attention : AttentionScratch {
 public:
  Attention(const Attend& call, const QueryTile& tile, BumpAllocator memory)
      : AttentionScratch(call.cache, memory),
        call_(call),
        cache_(call.cache),
        sequence_(call.context, tile.first_row, call.cache),
        tile_(tile),
        num_queries_(tile.rows * tile.heads),
        kv_head_(call.cache_head[tile.first_head]) {}

  void run() {
    const auto [first_key, keys] = begin();
    const int64_t first_tile = first_key / key_tile * key_tile;
    if (keys > 0) start_prefetch(first_tile, keys);
    for (int64_t start = first_tile; start < keys; start += key_tile) {
      open_tile(start, keys);
      const int64_t groups = ceil_div(num_queries_, attention_rows);
      for (int64_t group = 0, first = 0; group < groups; ++group) {
        const int64_t count = ceil_div(num_queries_ - first, groups - group);
        with_constant<attention_rows>(count, [&](auto rows) { attend<rows>(first, start); });
        first += count;
      }
    }
    write_output();
  }

 private:
  static constexpr int depth = Operand::depth, page_slices = page_tokens / depth;
  static constexpr int series_degree = Operand::rounds_inputs ? 4 : 7;
  static constexpr bool is_int8 = Operand::format == Format::int8;
  static_assert(cache_block % (attention_vectors * lanes) == 0);  // so a register tile's values lie in one block

  int64_t row_of(int64_t query) const { return tile_.first_row + query / tile_.heads; }
  int64_t head_of(int64_t query) const { return tile_.first_head + query % tile_.heads; }

  const int32_t* selected() const { return call_.selected.at<int32_t>(tile_.first_row, kv_head_); }

  // The keys that a row sees: positions, or if it is sparse, indices into its list.
  Range keys_of(int64_t row) const {
    const int64_t tokens = Sequence(call_.context, row, cache_).tokens();
    if (!call_.sparse || tokens == 0) return {std::max<int64_t>(tokens - call_.window, 0), tokens};
    return {0, std::find(selected(), selected() + call_.selected.width, -1) - selected()};
  }

  // Prepares the queries and clears their sums. Returns the keys that any of the queries sees.
  Range begin() {
    Range all = keys_of(tile_.first_row);
    const float scale = call_.scale * std::numbers::log2e_v<float>;
    for (int64_t query = 0; query < num_queries_; ++query) {
      const float* x = call_.queries.at<float>(row_of(query), head_of(query));
      for (int64_t i = 0, width = cache_.key_width; i < width; i += lanes)
        store(scaled_query + i, load(x + i, width - i) * scale);
      if constexpr (is_int8) hadamard(scaled_query, cache_.key_width, cache_.key_rotation(), scaled_query);
      Operand::prepare(scaled_query, cache_.key_width, PreparedInputs{queries, num_queries_}.from_row(query));
      const bool starts_row = query % tile_.heads == 0;
      visible_keys[query] = starts_row ? keys_of(row_of(query)) : visible_keys[query - 1];
      all = {std::min(all.start, visible_keys[query].start), std::max(all.stop, visible_keys[query].stop)};
      maxima[query] = std::numeric_limits<float>::lowest();  // finite, so that a tile of masked keys adds zeros
      totals[query] = {};
      if (call_.sinks) {
        maxima[query] = call_.sinks[head_of(query)] * std::numbers::log2e_v<float>;
        totals[query].parts[0][0] = 1;
      }
    }
    std::fill_n(sums, num_queries_ * sums_stride, 0.0f);
    return all;
  }

  // The head's part of the page that holds a key. Past the last key it is that key's, whose scores are then masked.
  const char* page_of(int64_t key, int64_t keys) const {
    key = std::min(key, keys - 1);
    return cache_.values(sequence_.page(call_.sparse ? selected()[key] : key), kv_head_);
  }

  // Between two steps the weights push the cache out to memory, and a page is too short for the CPU to see a stream
  // in it. So each tile asks for the next one's lines as it works, and only the first is waited for.
  void start_prefetch(int64_t start, int64_t keys) {
    for (int64_t i = 0; i < tile_pages; ++i) next_pages_[i] = page_of(start + i * page_tokens, keys);
    unfetched_bytes_ = start < keys ? cache_.head_bytes() : 0;
  }

  INLINE void prefetch_lines(int64_t& unfetched_bytes) const {
    if (unfetched_bytes <= 0) return;
    unfetched_bytes -= cache_line;
    UNROLLED for (const char* page : next_pages_) __builtin_prefetch(page + unfetched_bytes);
  }

  // Points `keys_` and `values_` at the pages of the key tile from `start` on.
  void open_tile(int64_t start, int64_t keys) {
    while (unfetched_bytes_ > 0) prefetch_lines(unfetched_bytes_);
    for (int64_t i = 0; i < tile_pages; ++i) {
      const int64_t key = start + i * page_tokens;
      const char* page = next_pages_[i];
      if (call_.sparse && key < keys) {
        const std::span listed(selected() + key, std::min(page_tokens, keys - key));
        page = gather_page<Operand>(cache_, sequence_, kv_head_, listed, gathered_pages + i * cache_.head_bytes());
      }
      keys_[i] = page + cache_.values_bytes();
      values_[i] = page;
      if (cache_.values_in_keys && key < keys) {
        char* const own = values + i * page_tokens * cache_.value_width * float_bytes(Operand::format);
        values_from_keys<Operand::format>(keys_[i], cache_.value_width, own);
        values_[i] = own;
      }
    }
    start_prefetch(start + key_tile, keys);
  }

  // Takes `rows` queries through the open tile.
  template <int rows>
  void attend(int64_t first, int64_t start) {
    Range seen[rows];                   // by each query, within the tile
    Range shared{0, key_tile / depth};  // by all of them, in whole slices
    int64_t num_keys = 0;
    for (int r = 0; r < rows; ++r) {
      const auto within = [start](int64_t key) { return std::clamp<int64_t>(key - start, 0, key_tile); };
      seen[r] = {within(visible_keys[first + r].start), within(visible_keys[first + r].stop)};
      shared = {std::max(shared.start, ceil_div(seen[r].start, depth)), std::min(shared.stop, seen[r].stop / depth)};
      if (seen[r].start < seen[r].stop) num_keys = std::max(num_keys, seen[r].stop);
    }
    if (num_keys == 0) return;

    alignas(cache_line) float scores[rows][key_tile];
    compute_scores<rows>(first, num_keys, scores[0]);
    const PreparedInputs prob_rows{probs, attention_rows};
    online_softmax(first, seen, scores[0]);

    // A value that a query does not see may be NaN, which no weight of zero would hide. So the queries go together
    // only where all of them see, and each goes alone before and after.
    const auto add_alone = [&](int r, int64_t from, int64_t to) {
      if (from < to) add_tokens(first + r, prob_rows.from_row(r), from, to);
    };
    if (shared.start >= shared.stop) {
      for (int r = 0; r < rows; ++r) add_alone(r, seen[r].start, seen[r].stop);
      return;
    }
    for (int r = 0; r < rows; ++r) add_alone(r, seen[r].start, shared.start * depth);
    add_values<rows>(first, prob_rows, shared.start, shared.stop);
    for (int r = 0; r < rows; ++r) add_alone(r, shared.stop * depth, seen[r].stop);
  }

  // Adds the values of the tile's tokens [from, to) to one query's sums.
  void add_tokens(int64_t query, PreparedInputs x, int64_t from, int64_t to) {
    if (from % depth) {
      add_half_slice(query, x, from);
      ++from;
    }
    if (from / depth < to / depth) add_values<1>(query, x, from / depth, to / depth);
    if (to % depth) add_half_slice(query, x, to - 1);
  }

  // scores = queries @ keys, for the first `keys` of the open tile.
  template <int rows>
  void compute_scores(int64_t first, int64_t keys, float* scores) {
    const PreparedInputs x = PreparedInputs{queries, num_queries_}.from_row(first);
    const int64_t slices = cache_.key_width / depth;
    const int64_t block_slices = is_int8 ? cache_block : slices;
    int64_t unfetched_bytes = unfetched_bytes_;
    for (int64_t key = 0; key < keys; key += attention_vectors * lanes) {
      const char* columns[attention_vectors];
      UNROLLED for (int v = 0; v < attention_vectors; ++v) {
        const int64_t token = key + v * lanes;
        columns[v] = keys_[token / page_tokens] + token % page_tokens * Operand::column_bytes;
      }
      for (int64_t start = 0; start < slices; start += block_slices) {
        Vec products[rows][attention_vectors] = {};
        for (int64_t slice = start, stop = std::min(slices, start + block_slices); slice < stop; ++slice) {
          prefetch_lines(unfetched_bytes);
          const int64_t offset = slice * page_tokens * Operand::column_bytes;
          multiply_slice<Operand>(products, x.word(slice * Operand::parts), [&](int v) { return columns[v] + offset; });
        }
        if constexpr (is_int8) apply_key_scales(products, key, start / cache_block, scores);
        store_sums(products, scores + key, key_tile);
      }
    }
    unfetched_bytes_ = unfetched_bytes;
  }

  // The scales of a vector of the open tile's tokens. `offset` is counted from a page's keys.
  INLINE Vec scales_at(int64_t offset, int64_t token) const {
    return load(keys_[token / page_tokens] + offset + token % page_tokens * sizeof(float));
  }

  // Scales one block's products with the keys from `key` on, and adds the scores of the blocks before it.
  template <int rows>
  INLINE void apply_key_scales(Vec (&products)[rows][attention_vectors], int64_t key, int64_t block,
                               const float* scores) const {
    UNROLLED for (int v = 0; v < attention_vectors; ++v) {
      const int64_t token = key + v * lanes;
      const Vec scales = scales_at(cache_.key_scales(block), token);
      UNROLLED for (int r = 0; r < rows; ++r) {
        products[r][v] = fma(products[r][v], scales, block ? load(scores + r * key_tile + token) : Vec{});
      }
    }
  }

  // The probabilities of some queries, times the scales of one block of each token's value.
  PreparedInputs with_value_scales(PreparedInputs x, int rows, int64_t block) const {
    const PreparedInputs out{scaled_probs, attention_rows};
    const int64_t offset = cache_.value_scales(block);
    for (int64_t token = 0; token < key_tile; token += lanes) {
      const Vec scales = scales_at(offset, token);
      for (int r = 0; r < rows; ++r) store(out.from_row(r).word(token), load(x.from_row(r).word(token)) * scales);
    }
    return out;
  }

  // Turns the scores of some queries into probabilities, each relative to its query's running maximum.
  [[gnu::noinline]] void online_softmax(int64_t first, std::span<const Range> seen, float* scores) {
    for (size_t r = 0; r < seen.size(); ++r)
      online_softmax(first + r, seen[r], scores + r * key_tile, PreparedInputs{probs, attention_rows}.from_row(r));
  }

  INLINE void online_softmax(int64_t query, Range seen, float* scores, PreparedInputs out) {
    constexpr int vectors = key_tile / lanes;
    Vec masked[vectors], best = splat(-infinity);
    UNROLLED for (int v = 0; v < vectors; ++v) {
      masked[v] = load(scores + v * lanes);
      if (seen.size() < key_tile) {
        const Ints visible = first_lanes(seen.stop - v * lanes) & ~first_lanes(seen.start - v * lanes);
        masked[v] = visible ? masked[v] : splat(-infinity);
      }
      best = larger(masked[v], best);
    }
    const float tile_max = reduce_lanes(best, larger)[0];
    if (tile_max > maxima[query] + max_slack) raise_maximum(query, tile_max);
    const float maximum = maxima[query];
    LaneSum total = totals[query];
    UNROLLED for (int v = 0; v < vectors; ++v) {
      const Vec prob = exp2<series_degree>(masked[v] - maximum);
      total.parts[v % LaneSum::vectors] += prob;
      store(scores + v * lanes, prob);
    }
    totals[query] = total;
    Operand::prepare(scores, key_tile, out);
  }

  // Rescales what the query has summed so far.
  INLINE void raise_maximum(int64_t query, float maximum) {
    const Vec rescale = exp2<7>(splat(maxima[query] - maximum));
    maxima[query] = maximum;
    for (Vec& part : totals[query].parts) part *= rescale;
    float* query_sums = sums + query * sums_stride;
    for (int64_t i = 0, width = sums_stride; i < width; i += lanes)
      store(query_sums + i, load(query_sums + i) * rescale);
  }

  const char* value_slice(uint64_t slice) const {
    return values_[slice / page_slices] + slice % page_slices * cache_.value_width * Operand::column_bytes;
  }

  // sums += probabilities @ values.
  template <int rows>
  void add_values(int64_t first, PreparedInputs prob_rows, int64_t first_slice, int64_t stop_slice) {
    PreparedInputs x = prob_rows;
    const int64_t width = cache_.value_width;
    int64_t unfetched_bytes = unfetched_bytes_;
    for (int64_t column = 0; column < width; column += attention_vectors * lanes) {
      if (is_int8 && column % cache_block == 0) x = with_value_scales(prob_rows, rows, column / cache_block);
      // Vectors wholly past the width repeat the first, so as to stay within the page. Nobody reads their sums.
      int64_t offsets[attention_vectors];
      UNROLLED for (int v = 0; v < attention_vectors; ++v) {
        offsets[v] = (column + v * lanes < width ? column + v * lanes : 0) * Operand::column_bytes;
      }
      float* query_sums = sums + first * sums_stride + column;
      Vec products[rows][attention_vectors];
      UNROLLED for (int r = 0; r < rows; ++r) {
        UNROLLED for (int v = 0; v < attention_vectors; ++v) {
          products[r][v] = load(query_sums + r * sums_stride + v * lanes);
        }
      }
      for (int64_t slice = first_slice; slice < stop_slice; ++slice) {
        prefetch_lines(unfetched_bytes);
        const char* values = value_slice(slice);
        multiply_slice<Operand>(products, x.word(slice * Operand::parts), [&](int v) { return values + offsets[v]; });
      }
      store_sums(products, query_sums, sums_stride);
    }
    unfetched_bytes_ = unfetched_bytes;
  }

  // One token of a bfloat16 pair, when the query does not see the other.
  void add_half_slice(int64_t query, PreparedInputs x, int64_t token) {
    float* query_sums = sums + query * sums_stride;
    Vec prob;
    if constexpr (Operand::parts == 1) {  // the probabilities lie in pairs too
      const char* pair = reinterpret_cast<const char*>(x.word(token / 2));
      prob = splat(read_float(Format::bfloat16, pair + token % 2 * 2));
    } else {
      prob = Vec(splat_word(*x.word(token)));
    }
    for (int64_t i = 0; i < cache_.value_width; i += lanes) {
      const Vec value = Vec(Bfloat16::weights(value_slice(token / 2) + i * Bfloat16::column_bytes, token % 2));
      store(query_sums + i, fma(value, prob, load(query_sums + i)));
    }
  }

  void write_output() const {
    const int64_t width = cache_.value_width;
    for (int64_t query = 0; query < num_queries_; ++query) {
      float* out = call_.out.at<float>(row_of(query), head_of(query));
      const bool sees_keys = visible_keys[query].start < visible_keys[query].stop;  // a sink alone would give zeros
      const float inverse = sees_keys ? 1 / totals[query].sum() : not_a_number;
      for (int64_t i = 0; i < width; i += lanes)
        store(out + i, load(sums + query * sums_stride + i) * inverse, width - i);
      if constexpr (is_int8) hadamard(out, width, cache_.value_rotation(), out);
    }
  }

  const Attend& call_;
  const Cache& cache_;
  Sequence sequence_;
  QueryTile tile_;
  int64_t num_queries_, kv_head_;
  const char *keys_[tile_pages], *values_[tile_pages];  // of the open key tile
  const char* next_pages_[tile_pages];
  int64_t unfetched_bytes_ = 0;  // in each of the next pages
};

inline void reserve(const Attend& call, Pool& pool) {
  BumpAllocator measure;
  AttentionScratch(call.cache, measure);
  pool.reserve(measure.used(), call.queries.capacity * call.queries.heads * sizeof(QueryTile));
}

inline void run(const Attend& call, Pool& pool) {
  const int32_t rows = live_rows(call.queries, call.out.capacity, call.selected.capacity, call.context.rows());
  const int32_t heads = call.queries.heads;
  const Integers& first_page = call.context.first_page;
  // Fewer queries in a tile read the keys more often, which is still better than idle threads.
  const int64_t max_queries = std::min(max_tile_queries, ceil_div(int64_t{rows} * heads, pool.threads()));

  QueryTile* const tiles = reinterpret_cast<QueryTile*>(pool.shared_scratch());
  int64_t num_tiles = 0, keys_to_read = 0;
  int32_t head = 0;
  while (head < heads) {
    int32_t tile_heads = 1;
    while (head + tile_heads < heads && tile_heads < max_queries &&
           call.cache_head[head + tile_heads] == call.cache_head[head]) {
      ++tile_heads;
    }
    int32_t row = 0;
    while (row < rows) {
      int32_t tile_rows = 1;
      while (!call.sparse && row + tile_rows < rows && (tile_rows + 1) * tile_heads <= max_queries &&
             first_page[row + tile_rows] == first_page[row]) {
        ++tile_rows;
      }
      tiles[num_tiles++] = {.first_row = row, .rows = tile_rows, .first_head = head, .heads = tile_heads};
      keys_to_read += std::max<int64_t>(call.context.positions[row], key_tile) * tile_rows;
      row += tile_rows;
    }
    head += tile_heads;
  }

  constexpr int64_t elements_per_nanosecond = 8;
  const int64_t nanoseconds = keys_to_read * (call.cache.key_width + call.cache.value_width) / elements_per_nanosecond;
  const auto run_tiles = [&]<typename Operand>(Operand) {
    pool.for_each(num_tiles, nanoseconds, [&](int64_t item, char* scratch) {
      Attention<Operand>(call, tiles[item], BumpAllocator(scratch)).run();
    });
  };
  if (call.cache.format == Format::int8) return run_tiles(Int8{});
  with_float_operand(call.cache.format, call.cache.rounds_inputs, run_tiles);
}

ISA_END
