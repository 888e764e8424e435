// Reads a kernel's arguments from Python, and checks them. Each kernel's `bind` is written with this.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bindings/object.h"
#include "bindings/tensor_reader.h"
#include "kernels/activation.h"
#include "kernels/gemm/layout.h"
#include "kernels/kv_cache/layout.h"

namespace seamline {

class KernelReader : public TensorReader {
 public:
  KernelReader(const char* kind, float limit, bool rounds_inputs)
      : TensorReader(kind), limit(limit), rounds_inputs_(rounds_inputs) {}

  // These three return the rows once they have checked their shape.
  Rows flat(const Rows& rows) const;
  Rows shaped(const Rows& rows, int64_t heads, int64_t width) const;
  Rows like(const Rows& rows, const Rows& other) const { return shaped(rows, other.heads, other.width); }

  // These two refuse None.
  const float* floats(const Object& object, int64_t size);
  Integers integers(const Object& object);

  Matrix matrix(const Object& object);
  // The adapters of the first `slots` matrices of a stack, and which of them each row of `x` uses.
  LoraTable loras(const Object& matrix_object, const Matrix& matrix, int64_t slots, const Object& x);
  // Checks that rows of `inputs` columns can go through the matrix into `out`.
  void require_product(const Matrix& matrix, int64_t inputs, const Rows& out) const;

  Cache cache(const Object& pages);
  Context context(const Object& object);

  const float limit;  // the largest grain of an exact sum

 private:
  Matrix lora_factor(const Object& object, int64_t slots, bool gated);

  bool rounds_inputs_;
};

// These raise ValueError for a name or size that the kernels cannot take.
Function function_named(const std::string& name);
Format format_named(const std::string& name);
Format format_of(Dtype dtype);
PageLayout checked_page_layout(Format format, int64_t heads, int64_t key_width, int64_t value_width,
                               bool values_in_keys);

}  // namespace seamline
