#include "bind_backend.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "sampler.h"

namespace seamline {

Format format_named(const std::string& name) {
  if (name == "float32") return Format::float32;
  if (name == "bfloat16") return Format::bfloat16;
  if (name == "float16") return Format::float16;
  if (name == "int8") return Format::int8;
  if (name == "int4") return Format::int4;
  throw std::invalid_argument("There is no format " + name +
                              ". Use float32, bfloat16, float16, int8, int4 or fp8/BLOCK.");
}

Format format_of(Dtype dtype) {
  if (dtype == Dtype::float32) return Format::float32;
  if (dtype == Dtype::bfloat16) return Format::bfloat16;
  if (dtype == Dtype::float16) return Format::float16;
  throw std::invalid_argument("Weights and caches must be float32, bfloat16 or float16.");
}

// So that no count of bytes overflows, and lets a small buffer pass for a huge one.
static bool can_be_counted(std::initializer_list<int64_t> sizes) {
  double elements = 1;
  for (int64_t size : sizes) elements *= std::max<int64_t>(size, 1);
  return elements <= 0x1p48;
}

Packing checked_packing(const std::string& format, int64_t outputs, int64_t inputs, int64_t grain, bool gated) {
  int64_t block = 0;
  for (int64_t each = 8; each <= 4096; each *= 2) block = format == "fp8/" + std::to_string(each) ? each : block;
  const Packing packing{block ? Format::fp8 : format_named(format), outputs, inputs, grain, gated, block};
  const Binder check("A matrix");
  check.require(outputs >= 0 && inputs >= 0 && grain > 0, "sizes of zero or more, and a grain above zero");
  check.require(can_be_counted({outputs, inputs}), "at most 2^48 weights");
  check.require(!gated || outputs % 2 == 0, "as many gate rows as up rows");
  check.require(!is_quantized(packing.format) || grain % 8 == 0, "a grain that is a multiple of 8, to be quantised");
  check.require(!block || grain % 2 == 0, "an even grain, to be held as fp8");
  return packing;
}

Paging checked_paging(Format format, int64_t heads, int64_t key_width, int64_t value_width, bool values_in_keys) {
  const Binder check("A cache");
  check.require(heads >= 0 && key_width > 0 && key_width % 2 == 0 && value_width > 0,
                "keys of an even width, and values");
  check.require(can_be_counted({heads, std::max(key_width, value_width)}), "at most 2^48 numbers for each token");
  check.require(!values_in_keys || value_width <= key_width, "values no wider than the keys that hold them");
  return {format, heads, key_width, value_width, values_in_keys};
}

namespace {

using Bytes = nb::ndarray<nb::numpy, uint8_t>;

Bytes to_numpy(std::shared_ptr<char> memory, size_t size) {
  auto* held = new std::shared_ptr<char>(std::move(memory));
  const nb::capsule owner(held, [](void* pointer) noexcept { delete static_cast<std::shared_ptr<char>*>(pointer); });
  return Bytes(held->get(), {size}, owner);
}

void make_backend(Backend* self, std::shared_ptr<Pool> pool, const std::string& isa, bool rounds_inputs) {
  const auto& sets = instruction_sets();
  const auto found = std::ranges::find(sets, isa, &InstructionSet::name);
  if (found == sets.end()) throw std::invalid_argument("This CPU cannot run " + isa + ".");
  new (self) Backend{std::move(pool), *found, rounds_inputs, {}};
}

// `rows` are floats, or for an fp8 matrix the bytes of its codes, with `scales` beside them.
void pack(Backend& backend, const Packing& packing, nb::handle matrix, int64_t first_output, nb::handle rows,
          nb::handle scales) {
  Binder binder("pack");
  const Tensor to = binder.tensor(matrix), from = binder.tensor(rows);
  binder.require(to.dtype == Dtype::uint8 && to.shape == std::vector{packing.bytes()} &&
                     nb::cast<bool>(matrix.attr("is_contiguous")()),
                 "the bytes of one matrix");
  binder.require(from.shape.size() == 2 && from.shape[1] == packing.inputs && first_output >= 0 &&
                     first_output + from.shape[0] <= packing.outputs,
                 "pieces [rows, inputs] that each lie within one matrix");
  if (from.shape[0] * from.shape[1] == 0) return;
  binder.require(from.shape[1] == 1 || from.strides[1] == item_bytes(from.dtype), "contiguous rows");
  std::vector<Pack> pieces;
  const auto add = [&](const Tensor& source, Format format) {
    pieces.push_back({packing, to.data, first_output, source.data, format, source.shape[0], source.strides[0]});
  };
  if (packing.format == Format::fp8) {
    binder.require(!scales.is_none() && from.dtype == Dtype::uint8, "codes and scales for an fp8 matrix");
    const Tensor factors = binder.tensor(scales);
    binder.require(factors.dtype == Dtype::float32 && factors.shape == std::vector{from.shape[0], packing.blocks()} &&
                       (factors.shape[1] == 1 || factors.strides[1] == sizeof(float)),
                   "float32 scales [rows, blocks] with contiguous rows");
    add(factors, Format::float32);
  }
  add(from, packing.format == Format::fp8 ? Format::fp8 : format_of(from.dtype));
  nb::gil_scoped_release unlocked;
  Pool::Lease lease(*backend.pool);
  for (const Pack& piece : pieces) backend.isa->pack(piece, *backend.pool);
}

SampleRequest read_draw(const Binder& binder, nb::handle object, int64_t vocabulary) {
  SampleRequest draw;
  const auto read = [&]<typename T>(const char* name, T& field) { field = nb::cast<T>(object.attr(name)); };
  read("position", draw.position);
  read("scored_token", draw.scored_token);
  read("temperature", draw.temperature);
  read("top_k", draw.top_k);
  read("top_p", draw.top_p);
  read("min_p", draw.min_p);
  read("seed", draw.seed);
  read("repetition_penalty", draw.repetition_penalty);
  read("repeated", draw.repeated);
  const auto packed = nb::cast<nb::bytes>(object.attr("prompt_ids"));
  std::vector<int32_t> prompt_ids(packed.size() / sizeof(int32_t));
  std::copy_n(packed.c_str(), prompt_ids.size() * sizeof(int32_t), reinterpret_cast<char*>(prompt_ids.data()));
  draw.repeated.insert(draw.repeated.end(), prompt_ids.begin(), prompt_ids.end());
  read("logprob", draw.logprob);
  read("top_logprobs", draw.top_logprobs);
  for (auto [id, bias] : nb::cast<nb::dict>(object.attr("bias")))
    draw.bias.emplace_back(nb::cast<int64_t>(id), nb::cast<double>(bias));
  if (const nb::object allowed = object.attr("allowed"); !allowed.is_none()) {
    const auto mask = nb::cast<nb::bytes>(allowed);
    draw.allowed.emplace(mask.c_str(), mask.size());
  }
  const auto exists = [&](int64_t id) { return id >= 0 && id < vocabulary; };
  binder.require(exists(draw.scored_token.value_or(0)) && std::ranges::all_of(draw.repeated, exists) &&
                     std::ranges::all_of(draw.bias, exists, &std::pair<int64_t, double>::first),
                 "ids within the vocabulary");
  binder.require(draw.temperature >= 0 && draw.top_p >= 0 && draw.min_p >= 0,
                 "no negative temperature, top_p or min_p");
  return draw;
}

nb::list sample_rows(Backend& backend, nb::handle logits, nb::sequence objects) {
  Binder binder("sample");
  const Tensor rows = binder.tensor(logits);
  binder.require(rows.dtype == Dtype::float32 && rows.shape.size() == 2 && rows.shape[1] > 0 &&
                     (rows.shape[0] == 0 || rows.shape[1] == 1 || rows.strides[1] == sizeof(float)),
                 "float32 logits [rows, vocabulary] with contiguous rows");
  std::vector<SampleRequest> draws;
  for (nb::handle object : objects) draws.push_back(read_draw(binder, object, rows.shape[1]));
  binder.require(std::ssize(draws) <= rows.shape[0], "a row of logits for each draw");
  std::vector<SampleResult> answers;
  {
    nb::gil_scoped_release unlocked;
    answers = sample(*backend.isa, *backend.pool, reinterpret_cast<const float*>(rows.data),
                     rows.strides[0] / int64_t{sizeof(float)}, rows.shape[1], draws);
  }
  nb::list tuples;
  for (const SampleResult& drawn : answers) tuples.append(nb::make_tuple(drawn.token, drawn.logprob, drawn.top));
  return tuples;
}

}  // namespace

void bind_backend(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet* set : instruction_sets()) names.push_back(set->name);
    return names;
  });
  module.def("page_bytes", [](const std::string& format, int64_t heads, int64_t keys, int64_t values, bool in_keys) {
    return heads * checked_paging(format_named(format), heads, keys, values, in_keys).head_bytes();
  });
  module.def("map_memory", [](size_t bytes) { return to_numpy(map_memory(bytes, true), bytes); });

  nb::class_<Packing>(module, "Packing").def(nb::new_(&checked_packing)).def_prop_ro("bytes", &Packing::bytes);
  nb::class_<Backend>(module, "Backend")
      .def("__init__", make_backend)
      .def("allocate", [](Backend& self, size_t bytes) { return to_numpy(self.arena.allocate(bytes), bytes); })
      .def("pack", pack, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("sample", sample_rows);
  bind_kernels(module);
}

}  // namespace seamline
