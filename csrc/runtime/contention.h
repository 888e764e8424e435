// Tells a thread how much of its core goes to other threads.
#pragma once

#include <chrono>
#include <optional>

namespace seamline {

// Compares the thread's CPU time with the wall clock, over the periods in which it wants to run.
class ContentionMeter {
 public:
  void resume();  // the thread wants to run from now on
  void pause();   // it is about to sleep, or to do work that is not ours

  // The share of the time that it has lost, each time that a whole window has been measured.
  std::optional<double> lost_share();

 private:
  using Clock = std::chrono::steady_clock;

  // Many of the scheduler's time slices, so that one short visitor is not taken for a busy neighbour.
  static constexpr auto window = std::chrono::milliseconds(40);

  bool running_ = false;
  Clock::time_point wall_since_;
  std::chrono::nanoseconds cpu_since_{}, wall_{}, cpu_{};
};

}  // namespace seamline
