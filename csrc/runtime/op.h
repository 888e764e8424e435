// An op is a kernel or half an exchange, bound to its buffers once and run at every step.
#pragma once

namespace seamline {

class Pool;

class Op {
 public:
  virtual ~Op() = default;

  // Called on thread 0, and shares out its work if there is enough of it. An exchange that only another rank of this
  // process can complete returns false, and is called again later. It may throw std::runtime_error.
  virtual bool run(Pool& pool) = 0;
};

}  // namespace seamline
