#include "runtime/contention.h"

#include <time.h>

namespace seamline {
namespace {

std::chrono::nanoseconds thread_cpu_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void ContentionMeter::resume() {
  running_ = true;
  wall_since_ = Clock::now();
  cpu_since_ = thread_cpu_time();
}

void ContentionMeter::pause() {
  if (!running_) return;
  running_ = false;
  cpu_ += thread_cpu_time() - cpu_since_;
  wall_ += Clock::now() - wall_since_;
}

std::optional<double> ContentionMeter::lost_share() {
  if (running_ && wall_ + (Clock::now() - wall_since_) >= window) {
    pause();
    resume();
  }
  if (wall_ < window) return std::nullopt;
  const double cpu_share = static_cast<double>(cpu_.count()) / static_cast<double>(wall_.count());
  wall_ = {};
  cpu_ = {};
  return 1 - cpu_share;
}

}  // namespace seamline
