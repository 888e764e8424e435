// The threads that run ops. The caller is thread 0: it walks the op list alone, and wakes the others only for work
// that is worth sharing.
//
// Other programs may want the same cores. So thread 0 waits only for workers that have joined a task, and the others'
// items are stolen. A worker that keeps losing its core would still stall everyone for a time slice whenever it is
// preempted within a task, so it backs off for a while. If thread 0 keeps losing its core, it takes a worker's.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/contention.h"
#include "runtime/memory.h"
#include "runtime/op.h"
#include "runtime/waiting.h"

namespace seamline {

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

  int threads() const { return static_cast<int>(slots_.size()); }

  // Returns false, having run nothing, if the op must wait for another rank of this process.
  bool run(Op& op) { return op.run(*this); }

  // One thread's view of a task's items. It takes its own consecutive share first, so that it streams memory, and then
  // steals from the ends of the others'.
  class WorkQueue {
   public:
    WorkQueue(Pool& pool, int thread, int threads, int64_t items)
        : pool_(pool), thread_(thread), threads_(threads), items_(items) {}

    int64_t next();  // negative once every item is taken
    char* scratch() const { return pool_.slots_[thread_].scratch.data(); }

   private:
    Pool& pool_;
    int thread_, threads_;
    int emptied_shares_ = 0;
    int64_t items_;
    int64_t next_item_ = 0;  // if the thread works alone
  };

  // Has each thread call worker(queue) to get through `items`, which would take one thread about `nanoseconds`.
  template <typename Worker>
  void share(int64_t items, int64_t nanoseconds, const Worker& worker) {
    const auto task = [this, items, &worker](int thread, int threads) {
      WorkQueue queue(*this, thread, threads, items);
      worker(queue);
    };
    if (threads() == 1 || items <= 1 || nanoseconds < worth_sharing_ns) return task(0, 1);
    using Task = decltype(task);
    const auto call = [](const void* erased, int thread, int threads) {
      (*static_cast<Task*>(erased))(thread, threads);
    };
    fork_and_join(call, &task);
  }

  // Calls body(item, its thread's scratch) for each item.
  template <typename Body>
  void for_each(int64_t items, int64_t nanoseconds, const Body& body) {
    share(items, nanoseconds, [&body](WorkQueue& queue) {
      for (int64_t item; (item = queue.next()) >= 0;) body(item, queue.scratch());
    });
  }

  // Grows the scratch memory to at least these sizes.
  void reserve(int64_t bytes_per_thread, int64_t shared_bytes = 0);
  char* shared_scratch() const { return shared_scratch_.data(); }

 private:
  using TaskFunction = void (*)(const void* task, int thread, int threads);

  static constexpr int64_t worth_sharing_ns = 2000;

  struct ThreadSlot {
    // Items taken from the front of this thread's share in the low half, and from its back in the high half.
    alignas(cache_line) std::atomic<uint64_t> taken = 0;
    alignas(cache_line) Scratch scratch;
    std::atomic<bool> backing_off = false;
  };

  // Runs the task on thread 0 and on every worker that comes in time.
  void fork_and_join(TaskFunction function, const void* task);
  bool try_join(uint64_t task_number);
  void worker_loop(int thread);
  bool is_contended(double lost_share) const;
  void back_off(int thread, std::chrono::milliseconds time);
  void take_a_workers_core();
  void stop();

  std::vector<int> cores_;  // of each thread, or empty
  std::vector<ThreadSlot> slots_;
  std::vector<std::thread> workers_;
  Scratch shared_scratch_;
  std::mutex lease_mutex_;
  ContentionMeter caller_meter_;
  int last_swapped_ = 0;  // the worker whose core thread 0 took last

  std::atomic<bool> stopping_ = false;
  std::mutex stop_mutex_;
  std::condition_variable stopped_;

  alignas(cache_line) TaskFunction task_function_ = nullptr;
  const void* task_ = nullptr;
  WaitableCounter tasks_started_;
  WaitableCounter gate_;  // the task's number, whether workers may still join, and how many are within it
};

// Calls body(row) for each row, given roughly how many floats a plain pass over one would touch.
template <typename Body>
void for_rows(Pool& pool, int64_t rows, int64_t floats_per_row, const Body& body) {
  constexpr int64_t floats_per_item = 4096, floats_per_nanosecond = 8;
  const int64_t rows_per_item = ceil_div(floats_per_item, floats_per_row + 1);
  const int64_t nanoseconds = rows * floats_per_row / floats_per_nanosecond;
  pool.for_each(ceil_div(rows, rows_per_item), nanoseconds, [&](int64_t item, char*) {
    for (int64_t row = item * rows_per_item; row < std::min(rows, (item + 1) * rows_per_item); ++row) body(row);
  });
}

}  // namespace seamline
