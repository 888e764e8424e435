// Kernels for models that keep several streams of the residual, as hyper-connections do.
#pragma once

#include "kernels/kernel.h"
#include "kernels/simd/row_math.h"

namespace seamline {

constexpr int64_t max_streams = 16;  // of hyper-connections

struct Softmax {
  Rows x;

  static constexpr char name[] = "softmax";
  static Softmax bind(KernelReader& r, Object x) { return {.x = r.flat(r.activations(x))}; }
};

struct Blend {
  Rows x, plus, weights, out;  // `plus` is unused unless it has one
  bool has_plus;

  static constexpr char name[] = "blend";
  static Blend bind(KernelReader& r, Object x, Object plus, Object weights, Object out) {
    const Rows from = r.activations(x);
    const Rows to = r.activations(out);
    const bool has_plus = !plus.is_none();
    const int64_t inputs = has_plus ? from.heads + 1 : from.heads;
    return {
        .x = from,
        .plus = has_plus ? r.shaped(r.sums(plus), 1, from.width) : from,
        .weights = r.shaped(r.activations(weights), to.heads, inputs),
        .out = r.shaped(to, to.heads, from.width),
        .has_plus = has_plus,
    };
  }
};

struct Connect {
  Rows mixes, reading, writing;  // the last is unused if the mixes have only the reading part
  const float *scales, *bias;
  float eps, output_scale, output_eps;
  int64_t iterations;

  static constexpr char name[] = "connect";
  static Connect bind(KernelReader& r, Object mixes, Object rule, Object reading, Object writing) {
    const Rows from = r.flat(r.activations(mixes));
    const Rows to = r.flat(r.activations(reading));
    const int64_t n = to.width;
    r.require(n > 0 && n <= max_streams, "from 1 to 16 streams");
    // The mixes have a part for reading, then perhaps one for the output, then perhaps one from stream to stream.
    int64_t parts = 1;
    if (!writing.is_none()) parts = from.width == 2 * n ? 2 : 3;
    const int64_t width = parts < 3 ? parts * n : (2 + n) * n;
    return {
        .mixes = r.shaped(from, 1, width),
        .reading = to,
        .writing = writing.is_none() ? to : r.shaped(r.activations(writing), n, n + 1),
        .scales = r.floats(rule.attr("scales"), parts),
        .bias = r.floats(rule.attr("bias"), from.width),
        .eps = rule.field<float>("eps"),
        .output_scale = rule.field<float>("output_scale"),
        .output_eps = rule.field<float>("output_eps"),
        .iterations = rule.field<int32_t>("iterations"),
    };
  }
};

constexpr KernelList<Softmax, Blend, Connect> stream_kernels;

}  // namespace seamline

ISA_BEGIN

inline float scalar_exp(float x) { return exp(splat(x))[0]; }
inline float sigmoid(float x) { return 1 / (1 + scalar_exp(-x)); }

inline void softmax(float* x, int64_t size) {
  const float maximum = size ? *std::max_element(x, x + size) : 0;
  float total = 0;
  for (int64_t i = 0; i < size; ++i) {
    x[i] = scalar_exp(x[i] - maximum);
    total += x[i];
  }
  for (int64_t i = 0; i < size; ++i) x[i] /= total;
}

inline void run(const Softmax& call, Pool& pool) {
  for_rows(pool, call.x.live(), 64 * call.x.width, [&](int64_t row) { softmax(call.x.at<float>(row), call.x.width); });
}

inline void reserve(const Blend& call, Pool& pool) { pool.reserve((call.x.heads + 1) * call.x.width * sizeof(float)); }

inline void run(const Blend& call, Pool& pool) {
  const int64_t rows = live_rows(call.x, call.plus.capacity, call.weights.capacity, call.out.capacity);
  const int64_t width = call.x.width, inputs = call.weights.width;
  pool.for_each(rows, rows * call.out.heads * inputs * width / 16, [&](int64_t row, char* scratch) {
    float* const streams = reinterpret_cast<float*>(scratch);  // a copy, since `out` may be `x`
    for (int64_t head = 0; head < call.x.heads; ++head)
      std::copy_n(call.x.at<float>(row, head), width, streams + head * width);
    if (call.has_plus) {
      float* const last = streams + call.x.heads * width;
      std::fill_n(last, width, 0.0f);
      add_row(call.plus.at<char>(row), call.plus.dtype, width, 1.0f, last);
    }
    for (int64_t head = 0; head < call.out.heads; ++head) {
      const float* weights = call.weights.at<float>(row, head);
      for (int64_t i = 0; i < width; i += lanes) {
        Vec sum{};
        for (int64_t j = 0; j < inputs; ++j)
          sum = fma(load(streams + j * width + i, width - i), splat(weights[j]), sum);
        store(call.out.at<float>(row, head) + i, sum, width - i);
      }
    }
  });
}

// Makes flow[from * n + to] doubly stochastic: its columns sum to 1, then its rows, and so on in turn.
inline void sinkhorn(float* flow, int64_t n, int64_t iterations, float eps) {
  for (int64_t from = 0; from < n; ++from) softmax(flow + from * n, n);
  for (int64_t i = 0; i < n * n; ++i) flow[i] += eps;
  for (int64_t half_iteration = 0; half_iteration < 2 * iterations - 1; ++half_iteration) {
    const bool by_rows = half_iteration % 2;
    const int64_t along = by_rows ? 1 : n;
    const int64_t across = by_rows ? n : 1;
    for (float* line = flow; line < flow + n * across; line += across) {
      float total = 0;
      for (int64_t i = 0; i < n; ++i) total += line[i * along];
      for (int64_t i = 0; i < n; ++i) line[i * along] /= total + eps;
    }
  }
}

inline void run(const Connect& call, Pool& pool) {
  const int64_t n = call.reading.width, width = call.mixes.width;
  const int64_t rows = live_rows(call.mixes, call.reading.capacity, call.writing.capacity);
  for_rows(pool, rows, 32 * width * (1 + call.iterations), [&](int64_t row) {
    float logits[max_streams * (2 + max_streams)];
    for (int64_t i = 0; i < width; ++i) {
      const int64_t part = std::min<int64_t>(i / n, 2);
      logits[i] = call.mixes.at<float>(row)[i] * call.scales[part] + call.bias[i];
    }
    for (int64_t i = 0; i < n; ++i) call.reading.at<float>(row)[i] = sigmoid(logits[i]) + call.eps;
    if (width == n) return;
    float* const flow = width > 2 * n ? logits + 2 * n : nullptr;
    if (flow) sinkhorn(flow, n, call.iterations, call.eps);
    for (int64_t to = 0; to < n; ++to) {
      float* weights = call.writing.at<float>(row, to);
      for (int64_t from = 0; from < n; ++from) {
        const float identity = from == to ? 1 : 0;
        weights[from] = flow ? flow[from * n + to] : identity;
      }
      weights[n] = call.output_scale * sigmoid(logits[n + to]) + call.output_eps;
    }
  });
}

ISA_END
