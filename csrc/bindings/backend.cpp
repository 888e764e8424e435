// `_native.Backend`, and the functions with which Python allocates and packs weights and pages.
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "bindings/kernel_reader.h"
#include "bindings/module.h"

namespace seamline {
namespace {

using Bytes = nb::ndarray<nb::numpy, uint8_t>;

Bytes to_numpy(std::shared_ptr<char> memory, size_t size) {
  auto* held = new std::shared_ptr<char>(std::move(memory));
  const nb::capsule owner(held, [](void* pointer) noexcept { delete static_cast<std::shared_ptr<char>*>(pointer); });
  return Bytes(held->get(), {size}, owner);
}

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet* set : instruction_sets()) names.push_back(set->name);
  return names;
}

const InstructionSet* instruction_set_named(const std::string& name) {
  for (const InstructionSet* set : instruction_sets()) {
    if (set->name == name) return set;
  }
  throw std::invalid_argument("This CPU cannot run " + name + ".");
}

int64_t page_bytes(const std::string& format, int64_t heads, int64_t key_width, int64_t value_width, bool in_keys) {
  return heads * checked_page_layout(format_named(format), heads, key_width, value_width, in_keys).head_bytes();
}

void make_backend(Backend* self, std::shared_ptr<Pool> pool, const std::string& isa, bool rounds_inputs) {
  new (self) Backend{std::move(pool), instruction_set_named(isa), rounds_inputs, {}};
}

// `rows` are floats, or for an fp8 matrix the bytes of its codes, with `scales` beside them.
void pack(Backend& backend, const Packing& packing, nb::handle matrix, int64_t first_output, nb::handle rows,
          nb::handle scales) {
  TensorReader reader("pack");
  const Tensor to = reader.tensor(matrix);
  const Tensor from = reader.tensor(rows);
  reader.require(to.dtype == Dtype::uint8 && to.shape == std::vector{packing.bytes()} && to.is_contiguous_from(0),
                 "the bytes of one matrix");
  reader.require(from.shape.size() == 2 && from.shape[1] == packing.inputs && first_output >= 0 &&
                     first_output + from.shape[0] <= packing.outputs,
                 "pieces [rows, inputs] that each lie within one matrix");
  if (from.shape[0] * from.shape[1] == 0) return;
  reader.require(from.is_contiguous_from(1), "contiguous rows");

  std::vector<PackCall> calls;
  const auto add_call = [&](const Tensor& source, Format format) {
    calls.push_back({packing, to.data, first_output, source.data, format, source.shape[0], source.strides[0]});
  };
  if (packing.format == Format::fp8) {
    reader.require(!scales.is_none() && from.dtype == Dtype::uint8, "codes and scales for an fp8 matrix");
    const Tensor block_scales = reader.tensor(scales);
    const std::vector shape{from.shape[0], packing.blocks()};
    reader.require(
        block_scales.dtype == Dtype::float32 && block_scales.shape == shape && block_scales.is_contiguous_from(1),
        "float32 scales [rows, blocks] with contiguous rows");
    add_call(block_scales, Format::float32);
    add_call(from, Format::fp8);
  } else {
    add_call(from, format_of(from.dtype));
  }

  nb::gil_scoped_release unlocked;
  Pool::Lease lease(*backend.pool);
  for (const PackCall& call : calls) backend.isa->pack(call, *backend.pool);
}

}  // namespace

nb::class_<Backend> bind_backend(nb::module_& module) {
  module.def("instruction_sets", instruction_set_names);
  module.def("page_bytes", page_bytes);
  module.def("map_memory", [](size_t bytes) { return to_numpy(map_memory(bytes, true), bytes); });

  nb::class_<Packing>(module, "Packing").def(nb::new_(&checked_packing)).def_prop_ro("bytes", &Packing::bytes);
  return nb::class_<Backend>(module, "Backend")
      .def("__init__", make_backend)
      .def("allocate", [](Backend& self, size_t bytes) { return to_numpy(self.arena.allocate(bytes), bytes); })
      .def("pack", pack, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace seamline
