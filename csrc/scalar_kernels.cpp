#include "scalar_kernels.h"

#include <cmath>
#include <cstring>

#include "floats.h"

namespace seamline {
namespace {

constexpr int64_t scalar_cost = 16;  // of one element, next to a vector pass over it

// Calls emit(input, weight) for all of one output's weights.
template <typename Emit>
void unpack(const Matrix& matrix, int64_t output, const Emit& emit) {
  const char* panel = matrix.data + matrix.panel_of(output) * matrix.panel_bytes();
  const int64_t column = matrix.column_of(output);
  if (matrix.format == Format::fp8) {
    const int64_t block = matrix.block(), block_bytes = matrix.block_bytes();
    for (int64_t start = 0; start < matrix.inputs; start += block, panel += block_bytes) {
      const float scale = read<float>(panel + 4 * column);
      for (int64_t i = 0; i < std::min(block, matrix.inputs - start); ++i) {
        const int8_t code = read<int8_t>(panel + fp8_scale_bytes + i / 2 * fp8_step_bytes + 2 * column + i % 2);
        emit(start + i, from_float16(code << 7 & fp8_in_float16) * scale);
      }
    }
    return;
  }
  if (!is_quantized(matrix.format)) {
    for (int64_t input = 0; input < matrix.inputs; ++input)
      emit(input, read_float(matrix.format, panel + float_offset(matrix.format, panel_columns, input, column)));
    return;
  }
  const int64_t block = matrix.block(), block_bytes = matrix.block_bytes();
  for (int64_t start = 0; start < matrix.inputs; start += block, panel += block_bytes) {
    const float scale = from_bfloat16(read<uint16_t>(panel + 2 * column));
    const char* codes = panel + block_scale_bytes + 4 * column;
    for (int64_t i = 0; i < std::min(block, matrix.inputs - start); ++i) {
      const int code = matrix.format == Format::int8
                           ? read<int8_t>(codes + i / 4 * code_step_bytes + i % 4)
                           : (read<uint8_t>(codes + i / 8 * code_step_bytes + i % 4) >> (i & 4) & 15) - 8;
      emit(start + i, scale * code);
    }
  }
}

}  // namespace

void run(const Take& call, Pool& pool) {
  const auto& [x, out, places] = call;
  for_rows(pool, out.live(), out.heads * out.width, [&](int64_t row) {
    const int64_t place = places.of(row);
    if (place < 0 || place >= x.capacity) return;
    for (int64_t head = 0; head < out.heads; ++head)
      std::memmove(out.at<char>(row, head), x.at<char>(place, head), out.width * item_bytes(out.dtype));
  });
}

void run(const Fill& call, Pool& pool) {
  const Rows& out = call.out;
  for_rows(pool, out.live(), out.heads * out.width, [&](int64_t row) {
    for (int64_t head = 0; head < out.heads; ++head) {
      if (!call.row) {
        std::memset(out.at<char>(row, head), 0, out.width * item_bytes(out.dtype));
      } else if (out.dtype == Dtype::float32) {
        std::copy_n(call.row, out.width, out.at<float>(row, head));
      } else {
        for (int64_t i = 0; i < out.width; ++i) out.at<double>(row, head)[i] = on_grid(call.row[i], call.limit);
      }
    }
  });
}

void run(const Lookup& call, Pool& pool) {
  const Rows& out = call.out;
  for_rows(pool, live_rows(out, call.ids.size), out.width * scalar_cost, [&](int64_t row) {
    const int64_t output = call.ids[row] - call.first_id;
    if (output < 0 || output >= call.table.outputs) {
      std::memset(out.at<char>(row), 0, out.width * item_bytes(out.dtype));
    } else if (out.dtype == Dtype::float32) {
      unpack(call.table, output, [to = out.at<float>(row)](int64_t i, float weight) { to[i] = weight; });
    } else {
      unpack(call.table, output, [to = out.at<double>(row)](int64_t i, float weight) { to[i] = weight; });
    }
  });
}

void run(const Angles& call, Pool& pool) {
  const int64_t pairs = call.out.width / 2;
  for_rows(pool, live_rows(call.out, call.positions.size), pairs * 8 * scalar_cost, [&](int64_t row) {
    float* out = call.out.at<float>(row);
    for (int64_t i = 0; i < pairs; ++i) {
      const double angle = static_cast<float>(call.positions[row]) * call.frequencies[i];
      out[i] = call.scale * std::cos(angle);
      out[pairs + i] = call.scale * std::sin(angle);
    }
  });
}

void run(const Dispatch& call, Pool&) {
  const int64_t rows = call.ids.live();
  int32_t listed = call.edges[0] = 0;
  for (size_t peer = 0; peer < call.owners.size(); ++peer) {
    const auto owned = [&](int32_t id) { return call.owners[peer].contains(id); };
    for (int64_t row = 0; row < rows && listed < call.index.size; ++row) {
      const int32_t* ids = call.ids.at<int32_t>(row);
      if (std::any_of(ids, ids + call.ids.width, owned)) call.index[listed++] = row;
    }
    call.edges[peer + 1] = listed;
  }
}

}  // namespace seamline
