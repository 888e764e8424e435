#include "runtime/program.h"

#include <chrono>
#include <utility>

namespace seamline {

bool Program::run() {
  using Clock = std::chrono::steady_clock;
  Pool::Lease lease(pool_);
  const bool profiled = !seconds_.empty();
  Clock::time_point last = Clock::now();
  const size_t first = std::exchange(resume_at_, 0);
  for (size_t next = first; next < ops_.size(); ++next) {
    if (!pool_.run(*ops_[next])) {
      resume_at_ = next;
      return false;
    }
    if (profiled) {
      const Clock::time_point now = Clock::now();
      seconds_[next] += std::chrono::duration<double>(now - last).count();
      last = now;
    }
  }
  return true;
}

}  // namespace seamline
