#include <cmath>

#include "check.h"
#include "floats.h"
#include "isa.h"

namespace seamline {
namespace {

// Every code comes back from its value, and a value halfway between two codes goes to the even one.
void check_format(float (*widen)(uint16_t), uint16_t (*narrow)(float)) {
  for (uint32_t code = 0; code <= 0xffff; ++code) {
    const float value = widen(code), next = widen(code + 1);
    CHECK(std::isnan(value) ? std::isnan(widen(narrow(value))) : narrow(value) == code);
    if (std::isfinite(value) && std::isfinite(next)) CHECK(narrow(value + (next - value) / 2) == (code + 1) / 2 * 2);
  }
}

}  // namespace

void test_floats() {
  check_format(from_bfloat16, to_bfloat16);
  check_format(from_float16, to_float16);
  CHECK(from_float16(0x3c00) == 1 && from_float16(1) == 0x1p-24f && from_float16(0xfbff) == -65504);

  for (const InstructionSet* set : instruction_sets()) {
    for (float x = -86; x < 88; x += 0.037f)
      CHECK(std::fabs(set->exponentials(&x, 1, 0, 1, nullptr) / std::exp(double{x}) - 1) < 0x1p-22);
  }
}

}  // namespace seamline
