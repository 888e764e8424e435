// A list of native ops, replayed with no Python between them.
#pragma once

#include <utility>
#include <vector>

#include "runtime/op.h"
#include "runtime/pool.h"

namespace seamline {

class Program {
 public:
  Program(Pool& pool, std::vector<Op*> ops) : pool_(pool), ops_(std::move(ops)) {}

  // Runs to the end and returns true; or returns false at an op that must wait, and goes on from it next time.
  bool run();

  // From now on, add up the time that each op takes.
  void start_profile() { seconds_.assign(ops_.size(), 0.0); }
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  Pool& pool_;
  std::vector<Op*> ops_;
  size_t resume_at_ = 0;
  std::vector<double> seconds_;
};

}  // namespace seamline
