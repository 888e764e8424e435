// Included inside an instruction set's namespace, after its primitives; see isa/prelude.h. So the files here include
// nothing themselves, and each may use those listed before it.

// clang-format off
#include "vector.h"
#include "activation.h"
#include "rowwise.h"
#include "operands.h"
#include "exact_totals.h"
#include "tiles.h"
#include "terms.h"
#include "panel_output.h"
#include "matmul.h"
#include "pack.h"
#include "logits.h"
#include "experts.h"
#include "pages.h"
#include "attention.h"
#include "selection.h"
#include "mixers.h"
#include "residuals.h"
// clang-format on

using seamline::run;

// Most kernels need no scratch memory.
inline void reserve(const auto&, Pool&) {}

inline void run_call(const Call& call, Pool& pool) {
  std::visit([&](const auto& arguments) { run(arguments, pool); }, call);
}

// It starts on thread 0, and each kernel shares out its work if there is enough of it.
class Kernel final : public Op {
 public:
  Kernel(Call call, Pool& pool) : call_(std::move(call)), pool_(pool) {
    std::visit([&](const auto& arguments) { reserve(arguments, pool_); }, call_);
  }
  bool run(Pool&) override {
    run_call(call_, pool_);
    return true;
  }

 private:
  Call call_;
  Pool& pool_;
};

inline std::unique_ptr<Op> bind(Call call, Pool& pool) { return std::make_unique<Kernel>(std::move(call), pool); }

extern constinit const InstructionSet instruction_set{name, bind, pack, {add_norm_row, finalize_row}, peak, exponentials};
