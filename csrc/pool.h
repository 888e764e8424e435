// The threads that run ops. The caller is thread 0: it walks the op list alone, and wakes the others only for work
// that is worth sharing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "arena.h"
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

// A counter that threads wait on. They spin while the wait is short, then yield, and in the end sleep.
class alignas(cache_line) Signal {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }
  void advance();
  void await(uint32_t target);

 private:
  std::atomic<uint32_t> value_ = 0, sleepers_ = 0;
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
    std::lock_guard<std::mutex> lock_;
    std::vector<int> former_cores_;
  };

  int threads() const { return static_cast<int>(seats_.size()); }

  // Returns false, having run nothing, if the op must wait for another rank of this process.
  bool run(Op& op) { return op.run(*this); }

  // Calls task(thread) once on each thread, and returns when all have.
  template <typename Task>
  void on_every_thread(const Task& task) {
    fork_and_join([](const void* erased, const Thread& thread) { (*static_cast<const Task*>(erased))(thread); }, &task);
  }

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
    if (threads() > 1 && items > 1 && nanoseconds >= worth_sharing_ns) return on_every_thread(task);
    task({0, 1});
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
    // Tasks use the two in turn, so that a thread clears the idle one without a race.
    struct alignas(cache_line) {
      std::atomic<uint64_t> count = 0;
    } taken[2];
    Scratch scratch;
  };

  void fork_and_join(Call call, const void* task);
  void take_part(int index);
  void serve(int index);
  void stop();

  std::vector<int> cores_;
  std::vector<Seat> seats_;
  std::vector<std::thread> workers_;
  Scratch shared_;
  std::mutex leased_;

  alignas(cache_line) Call call_ = nullptr;  // null tells the workers to leave
  const void* task_ = nullptr;
  int turn_ = 0;
  Signal started_, finished_;
};

}  // namespace seamline
