#include "bindings/tensor_reader.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

namespace seamline {
namespace {

std::optional<Dtype> dtype_named(const std::string& name) {
  if (name == "torch.float32") return Dtype::float32;
  if (name == "torch.int32") return Dtype::int32;
  if (name == "torch.uint8") return Dtype::uint8;
  if (name == "torch.float64") return Dtype::float64;
  if (name == "torch.bfloat16") return Dtype::bfloat16;
  if (name == "torch.float16") return Dtype::float16;
  return std::nullopt;
}

}  // namespace

bool Tensor::is_contiguous_from(size_t first_axis) const {
  if (std::ranges::count(shape, 0) > 0) return true;
  int64_t dense_stride = item_bytes(dtype);
  for (size_t axis = shape.size(); axis > first_axis; --axis) {
    if (shape[axis - 1] > 1 && strides[axis - 1] != dense_stride) return false;
    dense_stride *= shape[axis - 1];
  }
  return true;
}

void TensorReader::require(bool condition, const char* expectation) const {
  if (!condition) throw std::invalid_argument(std::string(kind_) + " expects " + expectation + ".");
}

Tensor TensorReader::tensor(const Object& object) {
  require(object.field<bool>("is_cpu"), "tensors in host memory");
  const std::optional<Dtype> dtype = dtype_named(object.attr("dtype").call_method("__str__").as<std::string>());
  require(dtype.has_value(), "tensors of uint8, int32 or a float dtype");

  Tensor view{
      .data = reinterpret_cast<char*>(object.call_method("data_ptr").as<uintptr_t>()),
      .dtype = *dtype,
      .shape = object.field<std::vector<int64_t>>("shape"),
      .strides = object.call_method("stride").as<std::vector<int64_t>>(),
  };
  for (int64_t& stride : view.strides) stride *= item_bytes(view.dtype);
  // An empty tensor has no address. Lending it one keeps offsets from it well defined.
  alignas(cache_line) static char nothing[cache_line];
  if (!view.data) {
    view.data = nothing;
    std::ranges::fill(view.strides, 0);
  }
  tensors_.push_back(object);
  return view;
}

Integers TensorReader::optional_integers(const Object& object) {
  if (object.is_none()) return {};
  const Tensor view = tensor(object);
  require(view.dtype == Dtype::int32 && view.shape.size() <= 1, "counts and indices as int32 vectors");
  if (view.shape.empty()) return {.data = view.data, .size = 1, .stride = 0};
  return {.data = view.data, .size = view.shape[0], .stride = view.strides[0]};
}

const float* TensorReader::optional_floats(const Object& object, int64_t size) {
  if (object.is_none()) return nullptr;
  const Tensor view = tensor(object);
  const int64_t elements = object.call_method("numel").as<int64_t>();
  require(view.dtype == Dtype::float32 && view.is_contiguous_from(0) && elements == size,
          "contiguous float32 parameters that match the rows in size");
  return reinterpret_cast<const float*>(view.data);
}

Rows TensorReader::rows(const Object& object) {
  const Tensor view = tensor(object.attr("data"));
  const Integers count = optional_integers(object.attr("count"));
  require(count.size == 1, "a count of one int32");
  require(view.shape.size() == 2 || view.shape.size() == 3, "rows of [capacity, width] or [capacity, heads, width]");
  const bool has_heads = view.shape.size() == 3;
  const Rows rows{
      .data = view.data,
      .count = &count[0],
      .dtype = view.dtype,
      .capacity = view.shape[0],
      .heads = has_heads ? view.shape[1] : 1,
      .width = view.shape.back(),
      .row_stride = view.strides[0],
      .head_stride = has_heads ? view.strides[1] : 0,
  };
  require(view.is_contiguous_from(view.shape.size() - 1), "rows whose last axis is contiguous");
  return rows;
}

Rows TensorReader::rows(const Object& object, Dtype dtype) {
  const Rows view = rows(object);
  require(view.dtype == dtype, "float32 activations, int32 ids and uint8 codes");
  return view;
}

Rows TensorReader::sums(const Object& object) {
  const Rows view = rows(object);
  require(view.dtype == Dtype::float32 || view.dtype == Dtype::float64, "sums in float32 or float64");
  return view;
}

AddNorm TensorReader::add_norm(const Object& object) {
  const Rows residual = activations(object.attr("residual"));
  const Rows out = activations(object.attr("out"));
  require(residual.heads == 1 && out.heads == 1 && residual.width == out.width, "a residual as wide as its norm");
  const float* weight = optional_floats(object.attr("weight"), out.width);
  require(weight != nullptr, "a weight for its norm");
  return {
      .residual = residual,
      .scale = object.field<float>("scale"),
      .weight = weight,
      .eps = object.field<float>("eps"),
      .out = out,
  };
}

Unfinalized TensorReader::unfinalized(const Object& object) {
  const Rows parts = sums(object.attr("parts"));
  const Rows ids = rows(object.attr("ids"), Dtype::int32);
  require(ids.heads == 1 && ids.width == parts.heads, "one id for each part");
  return {.parts = parts, .ids = ids, .held = range(object.attr("held"))};
}

}  // namespace seamline
