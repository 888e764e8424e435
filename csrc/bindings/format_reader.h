// Reads a `Format` of kernels/formats.py, and checks it. These raise ValueError for one that the kernels cannot take.
#pragma once

#include <cstdint>

#include "bindings/object.h"
#include "kernels/gemm/layout.h"

namespace seamline {

Packing checked_packing(const Object& format, int64_t outputs, int64_t inputs, int64_t grain, bool gated);
StripLayout checked_strip(const Object& format, int64_t inputs);

}  // namespace seamline
