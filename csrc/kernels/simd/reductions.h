// The passes over a whole row of logits that the sampler and the router need.
#pragma once

#include <algorithm>
#include <bit>

#include "isa/instruction_set.h"
#include "kernels/simd/vector.h"

ISA_BEGIN

inline ArgMax argmax(const float* x, int64_t size) {
  Vec best = splat(-infinity);
  Ints largest{};  // magnitude
  Ints where{};    // the start of the vector in which each lane found its best
  for (int64_t i = 0; i < size; i += lanes) {
    const Vec value = load(x + i, size - i);
    const Ints better = size - i >= lanes ? value > best : (value > best) & first_lanes(size - i);
    best = better ? value : best;
    where = better ? Ints(splat_word(i)) : where;
    largest = larger(largest, magnitude_bits(value));
  }
  const bool finite = reduce_lanes(largest, larger)[0] < std::bit_cast<int32_t>(infinity);
  ArgMax result{best[0], where[0], finite};
  for (int lane = 1; lane < lanes; ++lane) {
    const int64_t index = where[lane] + lane;
    const bool wins_tie = best[lane] == result.value && index < result.index;
    if (best[lane] > result.value || wins_tie) result = {best[lane], index, finite};
  }
  return result;
}

inline double exp_and_sum(const float* x, int64_t size, float shift, float scale, float* out) {
  constexpr int64_t run_length = 512;  // short enough that a float32 sum loses no small terms beside a large one
  double sum = 0;
  for (int64_t run = 0; run < size; run += run_length) {
    LaneSum total;
    for (int64_t start = run; start < std::min(size, run + run_length); start += LaneSum::width) {
      UNROLLED for (int part = 0; part < LaneSum::vectors; ++part) {
        const int64_t i = start + part * lanes;
        const int64_t left = size - i;
        Vec value = exp((load(x + i, left) - shift) * scale);
        if (left < lanes) value = first_lanes(left) ? value : Vec{};
        if (out) store(out + i, value, left);
        total.parts[part] += value;
      }
    }
    sum += total.sum();
  }
  return sum;
}

ISA_END
