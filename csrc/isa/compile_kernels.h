// Compiles every kernel for the instruction set whose primitives came before, and defines its `instruction_set`.
#pragma once

#include <memory>
#include <variant>

#include "isa/instruction_set.h"
#include "isa/primitives.h"
#include "kernels/all.h"
#include "kernels/gemm/quantize.h"
#include "kernels/simd/reductions.h"

ISA_BEGIN

// Most kernels need no scratch memory.
inline void reserve(const auto&, Pool&) {}

inline void run_call(const KernelCall& call, Pool& pool) {
  std::visit([&](const auto& kernel) { run(kernel, pool); }, call.kernel);
}

// It starts on thread 0, and each kernel shares out its work if there is enough of it.
class KernelOp final : public Op {
 public:
  KernelOp(const KernelCall& call, Pool& pool) : call_(call), pool_(pool) {
    std::visit([&](const auto& kernel) { reserve(kernel, pool_); }, call_.kernel);
  }

  bool run(Pool&) override {
    run_call(call_, pool_);
    return true;
  }

 private:
  KernelCall call_;
  Pool& pool_;
};

inline std::unique_ptr<Op> make_op(const KernelCall& call, Pool& pool) {
  return std::make_unique<KernelOp>(call, pool);
}

extern constinit const InstructionSet instruction_set{
    .name = isa_name,
    .make_op = make_op,
    .quantize = quantize,
    .rows = {.add_norm = add_norm_row, .finalize = finalize_row},
    .argmax = argmax,
    .exp_and_sum = exp_and_sum,
};

ISA_END
