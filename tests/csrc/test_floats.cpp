#include <cmath>

#include "check.h"
#include "isa/instruction_set.h"
#include "runtime/floats.h"

namespace seamline {
namespace {

// Every code comes back from its value, and a value halfway between two codes goes to the even one.
void check_format(float (*decode)(uint16_t), uint16_t (*encode)(float)) {
  for (uint32_t code = 0; code <= 0xffff; ++code) {
    const float value = decode(code), next = decode(code + 1);
    CHECK(std::isnan(value) ? std::isnan(decode(encode(value))) : encode(value) == code);
    if (std::isfinite(value) && std::isfinite(next)) CHECK(encode(value + (next - value) / 2) == (code + 1) / 2 * 2);
  }
}

}  // namespace

void test_floats() {
  check_format(from_bfloat16, to_bfloat16);
  check_format(from_float16, to_float16);
  CHECK(from_float16(0x3c00) == 1 && from_float16(1) == 0x1p-24f && from_float16(0xfbff) == -65504);

  for (const InstructionSet* set : instruction_sets()) {
    for (float x = -86; x < 88; x += 0.037f)
      CHECK(std::fabs(set->exp_and_sum(&x, 1, 0, 1, nullptr) / std::exp(double{x}) - 1) < 0x1p-22);
  }
}

}  // namespace seamline
