#include "kernels/matmul.h"

#include <cstring>

namespace seamline {
namespace {

// Each of these calls emit(input, weight) for all the weights in one column of a panel. gemm/layout.h has the formats.
template <typename Emit>
void unpack_floats(const Matrix& matrix, const char* panel, int64_t column, const Emit& emit) {
  for (int64_t input = 0; input < matrix.inputs; ++input) {
    emit(input, read_float(matrix.format, panel + float_offset(matrix.format, panel_columns, input, column)));
  }
}

template <typename Emit>
void unpack_fp8(const Matrix& matrix, const char* panel, int64_t column, const Emit& emit) {
  const int64_t block = matrix.block(), block_bytes = matrix.block_bytes();
  for (int64_t start = 0; start < matrix.inputs; start += block, panel += block_bytes) {
    const float scale = read<float>(panel + 4 * column);
    const char* codes = panel + fp8_scale_bytes + 2 * column;
    for (int64_t i = 0; i < std::min(block, matrix.inputs - start); ++i) {
      const int8_t code = read<int8_t>(codes + i / 2 * fp8_slice_bytes + i % 2);
      emit(start + i, from_float16((code << 7) & fp8_in_float16) * scale);
    }
  }
}

int integer_code(Format format, const char* codes, int64_t i) {
  if (format == Format::int8) return read<int8_t>(codes + i / 4 * code_slice_bytes + i % 4);
  const uint8_t two_codes = read<uint8_t>(codes + i / 8 * code_slice_bytes + i % 4);
  const int shift = i & 4;
  return ((two_codes >> shift) & 15) - 8;
}

template <typename Emit>
void unpack_integers(const Matrix& matrix, const char* panel, int64_t column, const Emit& emit) {
  const int64_t block = matrix.block(), block_bytes = matrix.block_bytes();
  for (int64_t start = 0; start < matrix.inputs; start += block, panel += block_bytes) {
    const float scale = from_bfloat16(read<uint16_t>(panel + 2 * column));
    const char* codes = panel + block_scale_bytes + 4 * column;
    for (int64_t i = 0; i < std::min(block, matrix.inputs - start); ++i) {
      emit(start + i, scale * integer_code(matrix.format, codes, i));
    }
  }
}

template <typename T>
void unpack_output(const Matrix& matrix, int64_t output, T* out) {
  const char* panel = matrix.data + matrix.panel_of(output) * matrix.panel_bytes();
  const int64_t column = matrix.column_of(output);
  const auto emit = [out](int64_t input, float weight) { out[input] = weight; };
  if (matrix.format == Format::fp8) return unpack_fp8(matrix, panel, column, emit);
  if (is_quantized(matrix.format)) return unpack_integers(matrix, panel, column, emit);
  unpack_floats(matrix, panel, column, emit);
}

}  // namespace

void run(const Lookup& call, Pool& pool) {
  constexpr int64_t cost_of_weight = 16;  // next to a vector pass over one float
  const Rows& out = call.out;
  for_rows(pool, live_rows(out, call.ids.size), out.width * cost_of_weight, [&](int64_t row) {
    const int64_t output = call.ids[row] - call.first_id;
    if (output < 0 || output >= call.table.outputs) {
      std::memset(out.at<char>(row), 0, out.head_bytes());
    } else if (out.dtype == Dtype::float32) {
      unpack_output(call.table, output, out.at<float>(row));
    } else {
      unpack_output(call.table, output, out.at<double>(row));
    }
  });
}

}  // namespace seamline
