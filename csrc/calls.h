// The arguments of each kernel. src/seamline/kernels/interface.py says what the kernels compute.
//
// Shapes are checked when a call is bound. Counts, indices and slots change with every step, so kernels check those
// as they run, and skip whatever would lie outside a buffer.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "layout.h"
#include "op.h"
#include "row_routines.h"

namespace seamline {

// The rows that `first` counts, as far as all of the buffers reach.
template <typename... Others>
int64_t live_rows(const Rows& first, const Others&... capacities) {
  return std::min({first.live(), int64_t{capacities}...});
}

// Row i's place in another buffer: index[i], first + i, or i.
struct Places {
  Integers first, index;

  int64_t of(int64_t row) const {
    if (index.data) return row < index.size ? index[row] : -1;
    return first.data ? first[0] + row : row;
  }
};

struct Range {
  int64_t start, stop;

  bool contains(int64_t value) const { return start <= value && value < stop; }
};

struct Take {
  Rows x, out;
  Places places;
};

struct Fill {
  Rows out;
  const float* row;  // or null
  float limit;
};

struct Add {
  Rows x, into;
  float scale;
  Places places;
};

struct RmsNorm {
  Rows x, out;
  const float* weight;
  float eps;
};

struct AddThenNorm {
  Rows x;
  AddNorm then;
};

struct Squares {
  Rows x, out;
};

struct NormAcross {
  Rows x, squares;
  int64_t first_head, group;
  const float* weight;
  float eps;
};

struct Gate {
  Rows x, gates;
  Function function;
};

struct Lookup {
  Matrix table;
  Integers ids;
  int64_t first_id;
  Rows out;
};

// Both factors are float32 or bfloat16, and have a matrix for each that the call uses of the adapted stack.
struct Term {
  Matrix lora_a, lora_b;
};

// A matrix's terms, and the adapter of each row that meets it, counted from 1.
struct Terms {
  std::vector<std::optional<Term>> of_adapter;
  Integers adapters;

  const Term* of(int64_t row) const {
    const int64_t index = row < adapters.size ? int64_t{adapters[row]} - 1 : -1;
    return index >= 0 && index < std::ssize(of_adapter) && of_adapter[index] ? &*of_adapter[index] : nullptr;
  }
};

struct Matmul {
  Rows x, out;
  Matrix matrix;
  float limit;
  Terms terms = {};
};

struct Angles {
  Integers positions;
  const float* frequencies;
  double scale;
  Rows out;
};

struct Rope {
  Rows x, angles;
  bool interleaved;
};

struct RouteRows {
  Rows logits, ids, weights;
  bool softmax;
  const float* bias;  // or null
  int64_t groups, top_groups, group_best;
  bool renormalize;
  float scale;
};

struct Experts {
  Rows x, weights;
  Matrix up;
  std::optional<Matrix> down;
  Unfinalized out;
  float limit;
  Terms up_terms = {}, down_terms = {};
};

struct Finalize {
  Unfinalized x;
  bool has_plus;
  Rows plus, out;
};

struct IdentityExperts {
  Rows x, ids, weights, out;
  int64_t first_id;
  float limit;
};

struct Dispatch {
  Rows ids;
  std::vector<Range> owners;
  Integers index, edges;
};

enum class Minifloat { fp8, fp4 };
constexpr int64_t rounding_block = 32;
constexpr int64_t rounded_block_bytes(Minifloat format) {
  return 1 + (format == Minifloat::fp8 ? rounding_block : rounding_block / 2);
}

struct Quantize {
  Rows x, out;
  Minifloat format;
};

struct Dequantize {
  Rows x, out;
  Minifloat format;
};

// Some of one matrix's rows, on their way into its packing.
struct Pack {
  Packing packing;
  char* matrix;
  int64_t first_output;
  const char* source;
  Format source_format;
  int64_t rows, row_stride;
};

}  // namespace seamline
