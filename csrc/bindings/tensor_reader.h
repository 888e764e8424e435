// Reads torch tensors, and the operands of kernels/operands.py that both kernels and exchanges take.
#pragma once

#include <cstdint>
#include <vector>

#include "bindings/object.h"
#include "kernels/row_routines.h"
#include "runtime/buffers.h"
#include "runtime/sizes.h"

namespace seamline {

// A torch tensor in host memory. Strides are in bytes.
struct Tensor {
  char* data;
  Dtype dtype;
  std::vector<int64_t> shape, strides;

  // Whether the axes from `first_axis` on are contiguous. An empty tensor's are.
  bool is_contiguous_from(size_t first_axis) const;
};

// Reads the arguments of one op, and raises ValueError for any that the op could not safely run on.
class TensorReader {
 public:
  explicit TensorReader(const char* kind) : kind_(kind) {}

  // Raises "KIND expects EXPECTATION." unless the condition holds.
  void require(bool condition, const char* expectation) const;

  Tensor tensor(const Object& object);
  Integers optional_integers(const Object& object);                  // None gives null data
  const float* optional_floats(const Object& object, int64_t size);  // contiguous; None gives null
  Rows rows(const Object& object);                                   // [capacity, width] reads as one head
  Rows rows(const Object& object, Dtype dtype);
  Rows activations(const Object& object) { return rows(object, Dtype::float32); }
  Rows sums(const Object& object);  // float32 or float64
  AddNorm add_norm(const Object& object);
  Unfinalized unfinalized(const Object& object);

  static Range range(const Object& object) { return {object.field<int64_t>("start"), object.field<int64_t>("stop")}; }

  const char* kind() const { return kind_; }
  // All that were read so far. The op must keep them alive.
  const std::vector<Object>& tensors() const { return tensors_; }

 private:
  const char* kind_;
  std::vector<Object> tensors_;
};

}  // namespace seamline
