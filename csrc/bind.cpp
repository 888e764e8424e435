#include "bind.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "program.h"

namespace seamline {

void Binder::require(bool condition, const char* expectation) const {
  if (!condition) throw std::invalid_argument(std::string(kind_) + " expects " + expectation + ".");
}

Tensor Binder::tensor(nb::handle tensor) {
  static constexpr std::pair<const char*, Dtype> dtypes[] = {
      {"torch.float32", Dtype::float32}, {"torch.int32", Dtype::int32},       {"torch.uint8", Dtype::uint8},
      {"torch.float64", Dtype::float64}, {"torch.bfloat16", Dtype::bfloat16}, {"torch.float16", Dtype::float16}};
  require(nb::cast<bool>(tensor.attr("is_cpu")), "tensors in host memory");
  const std::string name = nb::str(nb::handle(tensor.attr("dtype"))).c_str();
  const auto* known = std::ranges::find(dtypes, name, &std::pair<const char*, Dtype>::first);
  require(known != std::end(dtypes), "tensors of uint8, int32 or a float dtype");

  Tensor view{reinterpret_cast<char*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")())), known->second,
              nb::cast<std::vector<int64_t>>(tensor.attr("shape")),
              nb::cast<std::vector<int64_t>>(tensor.attr("stride")())};
  for (int64_t& stride : view.strides) stride *= item_bytes(view.dtype);
  // An empty tensor has no address. Lending it one keeps offsets from it well defined.
  alignas(cache_line) static char nothing[cache_line];
  if (!view.data) {
    view.data = nothing;
    std::ranges::fill(view.strides, 0);
  }
  tensors_.push_back(nb::borrow(tensor));
  return view;
}

Integers Binder::integers(nb::handle object) {
  if (object.is_none()) return {};
  const Tensor view = tensor(object);
  require(view.dtype == Dtype::int32 && view.shape.size() <= 1, "counts and indices as int32 vectors");
  return view.shape.empty() ? Integers{view.data, 1, 0} : Integers{view.data, view.shape[0], view.strides[0]};
}

const float* Binder::floats(nb::handle object, int64_t size) {
  if (object.is_none()) return nullptr;
  const Tensor view = tensor(object);
  require(view.dtype == Dtype::float32 && nb::cast<bool>(object.attr("is_contiguous")()) &&
              nb::cast<int64_t>(object.attr("numel")()) == size,
          "contiguous float32 parameters that match the rows in size");
  return reinterpret_cast<const float*>(view.data);
}

Rows Binder::rows(nb::handle rows) {
  const Tensor view = tensor(rows.attr("data"));
  const Integers count = integers(rows.attr("count"));
  require(count.size == 1, "a count of one int32");
  require(view.shape.size() == 2 || view.shape.size() == 3, "rows of [capacity, width] or [capacity, heads, width]");
  const bool has_heads = view.shape.size() == 3;
  const int64_t capacity = view.shape[0], heads = has_heads ? view.shape[1] : 1, width = view.shape.back();
  require(capacity * heads == 0 || width <= 1 || view.strides.back() == item_bytes(view.dtype),
          "rows whose last axis is contiguous");
  return {view.data, &count[0], view.dtype, capacity, heads, width, view.strides[0], has_heads ? view.strides[1] : 0};
}

Rows Binder::rows(nb::handle object, Dtype dtype) {
  const Rows view = rows(object);
  require(view.dtype == dtype, "float32 activations, int32 ids and uint8 codes");
  return view;
}

Rows Binder::sums(nb::handle object) {
  const Rows view = rows(object);
  require(view.dtype == Dtype::float32 || view.dtype == Dtype::float64, "sums in float32 or float64");
  return view;
}

AddNorm Binder::add_norm(nb::handle then) {
  const Rows residual = rows(then.attr("residual"), Dtype::float32), out = rows(then.attr("out"), Dtype::float32);
  require(residual.heads == 1 && out.heads == 1 && residual.width == out.width, "a residual as wide as its norm");
  const float* weight = floats(then.attr("weight"), out.width);
  require(weight, "a weight for its norm");
  return {residual, nb::cast<float>(then.attr("scale")), weight, nb::cast<float>(then.attr("eps")), out};
}

Unfinalized Binder::unfinalized(nb::handle x) {
  const Rows parts = sums(x.attr("parts")), ids = rows(x.attr("ids"), Dtype::int32);
  require(ids.heads == 1 && ids.width == parts.heads, "one id for each part");
  const nb::object held = x.attr("held");
  return {parts, ids, nb::cast<int64_t>(held.attr("start")), nb::cast<int64_t>(held.attr("stop"))};
}

namespace {

bool call(BoundOp& bound) {
  if (bound.pool) {
    Pool::Lease lease(*bound.pool);
    return bound.pool->run(*bound.op);
  }
  thread_local Pool alone(1);
  return alone.run(*bound.op);
}

struct BoundProgram {
  std::shared_ptr<Pool> pool;
  nb::tuple ops;
  Program program;
};

void make_program(BoundProgram* self, std::shared_ptr<Pool> pool, nb::sequence sequence) {
  nb::tuple ops(sequence);
  std::vector<Op*> native;
  for (nb::handle op : ops) {
    const BoundOp& bound = nb::cast<BoundOp&>(op);
    if (bound.pool && bound.pool != pool) throw std::invalid_argument("A program takes only its own backend's ops.");
    native.push_back(bound.op.get());
  }
  new (self) BoundProgram{pool, ops, Program(*pool, std::move(native))};
}

void raise_engine_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const nb::builtin_exception&) {
    throw;
  } catch (const std::runtime_error& error) {
    PyErr_SetString(nb::module_::import_("seamline.errors").attr("EngineError").ptr(), error.what());
  }
}

}  // namespace
}  // namespace seamline

NB_MODULE(_native, module) {
  using namespace seamline;
  using unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::set_leak_warnings(false);  // a daemon thread may hold ops at exit
  nb::register_exception_translator(raise_engine_error);

  nb::class_<Pool>(module, "Pool").def(nb::init<int, std::vector<int>>());
  nb::class_<BoundOp>(module, "Op").def("__call__", call, unlocked()).def_ro("kind", &BoundOp::kind);
  nb::class_<BoundProgram>(module, "Program")
      .def("__init__", make_program)
      .def(
          "__call__", [](BoundProgram& self) { return self.program.run(); }, unlocked())
      .def("start_profile", [](BoundProgram& self) { self.program.start_profile(); })
      .def("seconds", [](BoundProgram& self) { return self.program.seconds(); });
  bind_backend(module);
  bind_exit(module);
  bind_exchange(module);
}
