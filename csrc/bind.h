// From Python's tensors to native ops.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <vector>

#include "op.h"
#include "pool.h"
#include "row_routines.h"

namespace seamline {

namespace nb = nanobind;

// What Python knows as `_native.Op`. Called on its own it runs on `pool`, or with none on the caller's thread.
struct BoundOp {
  std::shared_ptr<Op> op;
  const char* kind;  // names it in a profile
  std::shared_ptr<Pool> pool;
  std::vector<nb::object> tensors;  // kept alive for as long as the op points into them
};

// A torch tensor in host memory. Strides are in bytes.
struct Tensor {
  char* data;
  Dtype dtype;
  std::vector<int64_t> shape, strides;
};

// Reads the arguments of one op, and raises ValueError for any that it could not safely run on.
class Binder {
 public:
  explicit Binder(const char* kind) : kind_(kind) {}

  void require(bool condition, const char* expectation) const;

  Tensor tensor(nb::handle tensor);
  Integers integers(nb::handle tensor);                  // None gives null data
  const float* floats(nb::handle tensor, int64_t size);  // contiguous; None gives null
  Rows rows(nb::handle rows);                            // [capacity, width] reads as one head
  Rows rows(nb::handle rows, Dtype dtype);
  Rows sums(nb::handle rows);  // float32 or float64
  AddNorm add_norm(nb::handle then);
  Unfinalized unfinalized(nb::handle x);

  // The op, holding every tensor read so far.
  BoundOp finish(std::shared_ptr<Op> op, std::shared_ptr<Pool> pool = nullptr) const {
    return {std::move(op), kind_, std::move(pool), tensors_};
  }

 private:
  const char* kind_;
  std::vector<nb::object> tensors_;
};

void bind_exchange(nb::module_& module);
void bind_backend(nb::module_& module);
void bind_exit(nb::module_& module);

}  // namespace seamline
