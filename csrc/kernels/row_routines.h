// The arithmetic on one row that kernels and fused exchanges share, so that both give the same bits.
#pragma once

#include <cstdint>

#include "runtime/buffers.h"
#include "runtime/sizes.h"

namespace seamline {

// residual += scale * x, then out = rms_norm(residual).
struct AddNorm {
  Rows residual;
  float scale;
  const float* weight;
  float eps;
  Rows out;
};

// Each row's chosen experts' weighted outputs, of which only those with ids in `held` were written.
struct Unfinalized {
  Rows parts;  // [capacity, k, width], float32 or float64
  Rows ids;    // int32 [capacity, k]
  Range held;
};

struct RowRoutines {
  // `x` is one row of float32 or float64, as wide as the residual.
  void (*add_norm)(const void* x, Dtype dtype, const AddNorm& then, int64_t row);
  // out = plus or zero, plus the row's held parts in order. Both have the parts' dtype, and `out` may be `plus`.
  void (*finalize)(const Unfinalized& x, int64_t row, const void* plus, void* out);
};

// Those of the widest instruction set that this CPU has. All sets give the same bits.
const RowRoutines& row_routines();

}  // namespace seamline
