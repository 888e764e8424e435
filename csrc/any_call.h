// A call of any kernel.
#pragma once

#include <variant>

#include "calls.h"
#include "mixer_calls.h"
#include "residual_calls.h"

namespace seamline {

using Call = std::variant<Take, Fill, Add, RmsNorm, AddThenNorm, Squares, NormAcross, Gate, Lookup, Matmul, Angles,
                          Rope, Store, Attend, RouteRows, Experts, Finalize, IdentityExperts, Dispatch, Quantize,
                          Dequantize, Conv, MambaScan, DeltaScan, LayerNorm, PoolKeys, Select, Softmax, Blend, Connect>;

}  // namespace seamline
