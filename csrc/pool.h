// The threads that run ops. The caller is thread 0: it walks the op list alone, and wakes the others only for work
// that is worth sharing.
//
// Other programs may want the same cores. So thread 0 waits only for workers that have joined a task, and the others'
// items are stolen. A worker that keeps losing its core would still stall everyone for a time slice whenever it is
// preempted within a task, so it sits out for a while. If thread 0 keeps losing its core, it takes a worker's.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "arena.h"
#include "contention.h"
#include "op.h"

namespace seamline {

// One turn of a spinning wait.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A word that threads wait on. They spin while the wait is short, and then sleep. They never yield: beside a busy
// process, that would give the core away for a whole time slice.
class alignas(cache_line) Signal {
 public:
  uint64_t value() const { return value_.load(); }
  void add(int64_t amount);
  bool compare_exchange(uint64_t& expected, uint64_t desired) { return value_.compare_exchange_weak(expected, desired); }

  // Returns the first value for which reached(value) holds. The meter is paused while the thread sleeps.
  template <typename Reached>
  uint64_t await(const Reached& reached, std::chrono::microseconds spin_time, ContentionMeter& meter);

 private:
  std::atomic<uint64_t> value_ = 0;
  std::atomic<uint32_t> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// One of the threads that run a task together.
struct Thread {
  int index, count;
};

class Pool {
 public:
  // Thread i is pinned to cores[i % cores.size()], if any are given.
  explicit Pool(int threads, std::vector<int> cores = {});
  ~Pool();

  // Holds the pool for the calling thread, which is on thread 0's core meanwhile. Running anything needs one.
  class Lease {
   public:
    explicit Lease(Pool& pool);
    ~Lease();

   private:
    Pool& pool_;
    std::lock_guard<std::mutex> lock_;
    std::vector<int> former_cores_;
  };

  int threads() const { return static_cast<int>(seats_.size()); }

  // Returns false, having run nothing, if the op must wait for another rank of this process.
  bool run(Op& op) { return op.run(*this); }

  // Deals items to one thread: first its own consecutive share, so that it streams memory, then the ends of others'.
  class Claims {
   public:
    Claims(Pool& pool, int thread, int threads, int64_t items)
        : pool_(pool), thread_(thread), threads_(threads), items_(items) {}

    int64_t next();  // negative once every item is taken
    int thread() const { return thread_; }
    char* scratch() const { return pool_.seats_[thread_].scratch.data(); }

   private:
    Pool& pool_;
    int thread_, threads_, emptied_ = 0;
    int64_t items_, dealt_ = 0;
  };

  // Has worker(claims) get through `items`, which would take one thread about `nanoseconds`.
  template <typename Worker>
  void share(int64_t items, int64_t nanoseconds, const Worker& worker) {
    const auto task = [this, items, &worker](const Thread& thread) {
      Claims claims(*this, thread.index, thread.count, items);
      worker(claims);
    };
    if (threads() == 1 || items <= 1 || nanoseconds < worth_sharing_ns) return task({0, 1});
    using Task = decltype(task);
    fork_and_join([](const void* erased, const Thread& thread) { (*static_cast<Task*>(erased))(thread); }, &task);
  }

  // Calls body(item, its thread's scratch) for each item.
  template <typename Body>
  void for_each(int64_t items, int64_t nanoseconds, const Body& body) {
    share(items, nanoseconds, [&body](Claims& claims) {
      for (int64_t item; (item = claims.next()) >= 0;) body(item, claims.scratch());
    });
  }

  void reserve(int64_t bytes_per_thread, int64_t shared_bytes = 0);
  char* shared_scratch() const { return shared_.data(); }

 private:
  using Call = void (*)(const void*, const Thread&);

  static constexpr int64_t worth_sharing_ns = 2000;

  struct Seat {
    // Items taken from the front of this thread's share in the low half, and from its back in the high half.
    alignas(cache_line) std::atomic<uint64_t> taken = 0;
    alignas(cache_line) Scratch scratch;
    std::atomic<bool> sits_out = false;
  };

  // Runs the task on thread 0 and on every worker that comes in time.
  void fork_and_join(Call call, const void* task);
  bool join(uint64_t task_number);
  void serve(int index);
  bool is_contended(double lost_share) const;
  void sit_out(int index, std::chrono::milliseconds time);
  void take_a_workers_core();
  void stop();

  std::vector<int> cores_;  // of each thread, or empty
  std::vector<Seat> seats_;
  std::vector<std::thread> workers_;
  Scratch shared_;
  std::mutex leased_;
  ContentionMeter caller_meter_;
  int last_swapped_ = 0;  // the worker whose core thread 0 took last

  std::atomic<bool> stopping_ = false;
  std::mutex resting_;
  std::condition_variable stopped_;

  alignas(cache_line) Call call_ = nullptr;
  const void* task_ = nullptr;
  Signal started_;  // counts the tasks
  Signal gate_;     // the task's number, whether it is open, and how many workers are within it
};

}  // namespace seamline
