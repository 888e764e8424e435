// Rows rounded to fp8 (E4M3) or fp4 (E2M1), and back.
#include <array>

#include "kernels/rows.h"

namespace seamline {
namespace {

// Of float32, and of a block's scale.
constexpr int exponent_bias = 127, min_exponent = -126, nan_exponent = 255, float_mantissa_bits = 23;

struct Encoding {
  int bits, mantissa_bits, bias;
  float largest;

  // The code of a value within the range.
  uint8_t encode(float x) const {
    const int exponent_field = (std::bit_cast<uint32_t>(x) >> float_mantissa_bits) & 255;
    const int exponent = std::max(exponent_field - exponent_bias, 1 - bias);
    // Adding a float whose last place is the code's rounds to it. A carry runs on into the exponent, as it should.
    const uint32_t rounder = (exponent - mantissa_bits + float_mantissa_bits + exponent_bias) << float_mantissa_bits;
    const uint32_t mantissa = std::bit_cast<uint32_t>(std::fabs(x) + std::bit_cast<float>(rounder)) - rounder;
    const uint32_t magnitude = ((exponent + bias - 1) << mantissa_bits) + mantissa;
    return (std::signbit(x) << (bits - 1)) | magnitude;
  }

  // The value of each code.
  std::array<float, 256> values() const {
    std::array<float, 256> table{};
    const int sign = 1 << (bits - 1);
    const int implicit_one = 1 << mantissa_bits;
    for (int code = 0; code < sign; ++code) {
      const int exponent_field = code / implicit_one;
      const int mantissa = code % implicit_one + (exponent_field ? implicit_one : 0);
      table[code] = std::ldexp(mantissa, std::max(exponent_field, 1) - bias - mantissa_bits);
      table[sign + code] = -table[code];
    }
    return table;
  }
};

constexpr Encoding fp8{.bits = 8, .mantissa_bits = 3, .bias = 7, .largest = 448.0f};
constexpr Encoding fp4{.bits = 4, .mantissa_bits = 1, .bias = 1, .largest = 6.0f};

float power_of_two(int exponent) { return std::bit_cast<float>((exponent + exponent_bias) << float_mantissa_bits); }

template <const Encoding& encoding>
void quantize_block(const float* x, int64_t size, uint8_t* out) {
  constexpr int64_t code_bytes = rounding_block * encoding.bits / 8;
  std::fill_n(out, code_bytes, 0);
  uint32_t largest = 0;  // as bits, in which a NaN is above everything
  for (int64_t i = 0; i < size; ++i) largest = std::max(largest, std::bit_cast<uint32_t>(x[i]) & 0x7fffffff);
  if (largest >= std::bit_cast<uint32_t>(infinity)) {
    out[code_bytes] = nan_exponent;
    return;
  }
  const int64_t excess = int64_t{largest} - std::bit_cast<uint32_t>(encoding.largest);
  const int64_t doublings = (excess + (1 << float_mantissa_bits) - 1) >> float_mantissa_bits;
  const int exponent = std::max<int64_t>(doublings, min_exponent);
  out[code_bytes] = exponent + exponent_bias;
  for (int64_t i = 0; i < size; ++i) {
    const int64_t bit = i * encoding.bits;
    out[bit / 8] |= encoding.encode(x[i] * power_of_two(-exponent)) << (bit % 8);
  }
}

template <const Encoding& encoding>
void dequantize_block(const uint8_t* x, int64_t size, float* out) {
  static const std::array<float, 256> values = encoding.values();
  constexpr int code_mask = (1 << encoding.bits) - 1;
  const int exponent = x[rounding_block * encoding.bits / 8];
  const float scale = exponent == nan_exponent ? not_a_number : power_of_two(exponent - exponent_bias);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t bit = i * encoding.bits;
    out[i] = scale * values[(x[bit / 8] >> (bit % 8)) & code_mask];
  }
}

// Calls body(values, size, codes) for each block of each row.
template <typename Body>
void for_blocks(Pool& pool, int64_t rows, const Rows& values, const Rows& codes, Minifloat format, const Body& body) {
  for_rows(pool, rows, 8 * values.width, [&](int64_t row) {
    uint8_t* block = codes.at<uint8_t>(row);
    for (int64_t start = 0; start < values.width; start += rounding_block) {
      body(values.at<float>(row) + start, std::min(rounding_block, values.width - start), block);
      block += rounded_block_bytes(format);
    }
  });
}

}  // namespace

void run(const Quantize& call, Pool& pool) {
  const auto quantize = call.format == Minifloat::fp8 ? quantize_block<fp8> : quantize_block<fp4>;
  for_blocks(pool, live_rows(call.x, call.out.capacity), call.x, call.out, call.format, quantize);
}

void run(const Dequantize& call, Pool& pool) {
  const auto dequantize = call.format == Minifloat::fp8 ? dequantize_block<fp8> : dequantize_block<fp4>;
  for_blocks(pool, live_rows(call.x, call.out.capacity), call.out, call.x, call.format,
             [dequantize](float* values, int64_t size, const uint8_t* codes) { dequantize(codes, size, values); });
}

}  // namespace seamline
