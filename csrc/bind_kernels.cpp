// Each kernel's arguments, read from Python and checked. The names and order are those of `Kernels`.
#include "bind_reader.h"

namespace seamline {
namespace {

Call take(Reader& r, Object x, Object out, Object first, Object index) {
  const Rows from = r.rows(x), to = r.like(r.rows(out), from);
  r.require(from.dtype == to.dtype, "one dtype on both sides");
  return Take{from, to, r.places(first, index)};
}

Call fill(Reader& r, Object out, Object row) {
  const Rows to = row.is_none() ? r.rows(out) : r.sums(out);
  return Fill{to, r.floats(row, to.width), r.limit};
}

Call add(Reader& r, Object x, Object into, float scale, Object first, Object index) {
  const Rows from = r.sums(x);
  return Add{from, r.like(r.sums(into), from), scale, r.places(first, index)};
}

Call rms_norm(Reader& r, Object x, Object weight, float eps, Object out) {
  const Rows from = r.activations(x);
  return RmsNorm{from, r.like(r.activations(out), from), r.parameters(weight, from.width), eps};
}

Call add_norm(Reader& r, Object x, Object then) {
  const AddNorm norm = r.add_norm(then);
  return AddThenNorm{r.like(r.sums(x), norm.residual), norm};
}

Call squares(Reader& r, Object x, Object out) {
  const Rows from = r.activations(x);
  return Squares{from, r.shaped(r.activations(out), 1, from.heads)};
}

Call norm_across(Reader& r, Object x, Object squares, int64_t first_head, int64_t group, Object weight, float eps) {
  const Rows values = r.activations(x), all = r.flat(r.activations(squares));
  r.require(group > 0 && all.width % group == 0 && first_head >= 0 && first_head + values.heads <= all.width,
            "squares of whole groups, among which are its own heads");
  return NormAcross{values, all, first_head, group, r.parameters(weight, values.heads * values.width), eps};
}

Call gate(Reader& r, Object x, Object gates, const std::string& function) {
  const Rows values = r.activations(x), factors = r.activations(gates);
  return Gate{values, r.shaped(factors, values.heads, factors.width == 1 ? 1 : values.width), function_named(function)};
}

Call lookup(Reader& r, Object table, Object ids, int64_t first_id, Object out) {
  const Matrix matrix = r.matrix(table);
  r.require(matrix.stack == 1, "a stack of one table");
  return Lookup{matrix, r.indices(ids), first_id, r.shaped(r.sums(out), 1, matrix.inputs)};
}

// One factor for the first `slots` matrices of a stack.
Matrix factor_of(Reader& r, Object object, int64_t slots, bool gated) {
  Matrix factor = r.matrix(object);
  r.require(factor.format == Format::float32 || factor.format == Format::bfloat16, "terms in float32 or bfloat16");
  r.require(factor.gated == gated && (factor.stack == 1 || factor.stack >= slots), "terms that lie like their matrix");
  if (factor.stack == 1) factor.stack_stride = 0;
  return factor;
}

Terms terms_of(Reader& r, Object object, const Matrix& matrix, int64_t slots, Object x) {
  Terms terms;
  for (Object each : object.attr("terms")) {
    std::optional<Term>& term = terms.of_adapter.emplace_back();
    if (each.is_none()) continue;
    term = {factor_of(r, each.attr("lora_a"), slots, false), factor_of(r, each.attr("lora_b"), slots, matrix.gated)};
    r.require(term->lora_a.inputs == matrix.inputs && term->lora_a.outputs == term->lora_b.inputs &&
                  term->lora_b.outputs == matrix.outputs,
              "terms whose product has the shape of their matrix");
  }
  if (!terms.of_adapter.empty()) terms.adapters = r.indices(x.attr("adapters"));
  return terms;
}

Call matmul(Reader& r, Object x, Object matrix, Object out) {
  Matmul call{r.activations(x), r.sums(out), r.matrix(matrix), r.limit};
  r.require(call.x.heads == call.out.heads && call.x.heads <= call.matrix.stack,
            "a matrix and an output for each head");
  r.require_product(call.matrix, call.x.width, call.out);
  call.terms = terms_of(r, matrix, call.matrix, call.x.heads, x);
  return call;
}

Call angles(Reader& r, Object positions, Object frequencies, double scale, Object out) {
  const Rows to = r.flat(r.activations(out));
  r.require(to.width % 2 == 0, "an even width");
  return Angles{r.indices(positions), r.parameters(frequencies, to.width / 2), scale, to};
}

Call rope(Reader& r, Object x, Object angles, bool interleaved) {
  const Rows values = r.activations(x);
  r.require(values.width % 2 == 0, "an even width");
  return Rope{values, r.shaped(r.activations(angles), 1, values.width), interleaved};
}

Call route(Reader& r, Object logits, Object routing, Object ids, Object weights) {
  const Rows scores = r.flat(r.activations(logits));
  const auto k = field<int64_t>(routing, "k");
  const auto score = field<std::string>(routing, "score");
  const RouteRows call{scores,
                       r.shaped(r.rows(ids, Dtype::int32), 1, k),
                       r.shaped(r.activations(weights), 1, k),
                       score == "softmax",
                       r.floats(routing.attr("bias"), scores.width),
                       field<int64_t>(routing, "groups"),
                       field<int64_t>(routing, "top_groups"),
                       field<int64_t>(routing, "group_best"),
                       field<bool>(routing, "renormalize"),
                       field<float>(routing, "scale")};
  r.require(call.softmax || score == "sigmoid", "the score softmax or sigmoid");
  r.require(k > 0 && k <= scores.width, "at least one choice, and no more than there are experts");
  r.require(call.groups > 0 && scores.width % call.groups == 0 && (call.group_best == 1 || call.group_best == 2),
            "equal groups, ranked by their best one or two");
  return call;
}

Call experts(Reader& r, Object x, Object weights, Object up, Object down, Object out) {
  const Unfinalized parts = r.unfinalized(out);
  Experts call{r.flat(r.activations(x)), r.like(r.activations(weights), parts.ids), r.matrix(up), {}, parts, r.limit};
  if (!down.is_none()) call.down = r.matrix(down);
  const Matrix& last = call.down ? *call.down : call.up;
  const int64_t held = parts.stop_held - parts.first_held;
  r.require(held >= 0 && held <= call.up.stack && held <= last.stack, "matrices for each held expert");
  r.require(call.up.inputs == call.x.width, "rows as wide as the experts' inputs");
  r.require_product(last, call.down ? call.up.width() : call.x.width, parts.parts);
  call.up_terms = terms_of(r, up, call.up, held, x);
  if (call.down) call.down_terms = terms_of(r, down, *call.down, held, x);
  return call;
}

Call finalize(Reader& r, Object x, Object plus, Object out) {
  const Unfinalized parts = r.unfinalized(x);
  const auto sum = [&](Object rows) {
    const Rows view = r.shaped(r.sums(rows), 1, parts.parts.width);
    r.require(view.dtype == parts.parts.dtype, "sums of the parts' dtype");
    return view;
  };
  return Finalize{parts, !plus.is_none(), sum(plus.is_none() ? out : plus), sum(out)};
}

Call identity_experts(Reader& r, Object x, Object ids, Object weights, int64_t first_id, Object out) {
  const Rows from = r.flat(r.activations(x)), chosen = r.flat(r.rows(ids, Dtype::int32));
  return IdentityExperts{from,     chosen, r.like(r.activations(weights), chosen), r.like(r.sums(out), from),
                         first_id, r.limit};
}

Call dispatch(Reader& r, Object ids, Object owners, Object index, Object edges) {
  Dispatch call{r.flat(r.rows(ids, Dtype::int32)), {}, r.indices(index), r.indices(edges)};
  for (Object owned : owners) call.owners.push_back({field<int64_t>(owned, "start"), field<int64_t>(owned, "stop")});
  r.require(call.edges.size > std::ssize(call.owners), "one more edge than there are owners");
  return call;
}

Call quantize(Reader& r, Object x, const std::string& format, Object out) {
  const Rows values = r.activations(x), codes = r.rows(out, Dtype::uint8);
  return Quantize{values, codes, r.minifloat(format, values, codes)};
}

Call dequantize(Reader& r, Object x, const std::string& format, Object out) {
  const Rows codes = r.rows(x, Dtype::uint8), values = r.activations(out);
  return Dequantize{codes, values, r.minifloat(format, values, codes)};
}

constexpr Kind kinds[] = {KIND(take),     KIND(fill),     KIND(add),         KIND(rms_norm),
                          KIND(add_norm), KIND(squares),  KIND(norm_across), KIND(gate),
                          KIND(lookup),   KIND(matmul),   KIND(angles),      KIND(rope),
                          KIND(route),    KIND(experts),  KIND(finalize),    KIND(identity_experts),
                          KIND(dispatch), KIND(quantize), KIND(dequantize)};

BoundOp kernel(const Backend& backend, float limit, const std::string& name, const nb::args& arguments) {
  for (const std::span<const Kind> list : {std::span<const Kind>(kinds), mixer_kinds(), residual_kinds()}) {
    const auto kind = std::ranges::find(list, name, &Kind::name);
    if (kind == list.end()) continue;
    Reader reader(kind->name, backend, limit);
    return reader.finish(backend.isa->bind(kind->read(reader, arguments), *backend.pool), backend.pool);
  }
  throw std::invalid_argument("There is no kernel " + name + ".");
}

}  // namespace

void bind_kernels(nb::module_& module) { module.def("kernel", kernel); }

}  // namespace seamline
