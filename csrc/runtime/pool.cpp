#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#endif

namespace seamline {
namespace {

using namespace std::chrono_literals;

// Long enough to outlast the Python between two steps, since waking a sleeper costs tens of microseconds.
constexpr auto worker_spin_time = 1000us;
// A worker that takes longer over its last item has probably lost its core, and may have ours.
constexpr auto caller_spin_time = 200us;
constexpr auto shortest_backoff = 100ms, longest_backoff = 1600ms;

// The fields of the gate.
constexpr uint64_t one_worker = 1, gate_open = uint64_t{1} << 20, one_task = gate_open << 1;
constexpr uint64_t workers_within(uint64_t gate) { return gate % gate_open; }

#ifdef __linux__
std::vector<int> allowed_cores() {
  std::vector<int> cores;
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) return cores;
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  return cores;
}

// Pinning is only ever for speed, so a core that the system refuses is no error.
void pin(pthread_t thread, const std::vector<int>& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int core : cores) CPU_SET(core, &set);
  pthread_setaffinity_np(thread, sizeof set, &set);
}
#else
std::vector<int> allowed_cores() { return {}; }
void pin(pthread_t, const std::vector<int>&) {}
#endif

}  // namespace

Pool::Pool(int threads, std::vector<int> cores) : slots_(std::max(threads, 0)) {
  if (threads < 1) throw std::invalid_argument("A pool needs at least one thread.");
  if (!cores.empty()) {
    for (int thread = 0; thread < threads; ++thread) cores_.push_back(cores[thread % cores.size()]);
  }
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { worker_loop(thread); });
      if (!cores_.empty()) pin(workers_.back().native_handle(), {cores_[thread]});
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(stop_mutex_);
    stopping_ = true;
  }
  stopped_.notify_all();
  tasks_started_.add(1);
  for (std::thread& worker : workers_) worker.join();
}

Pool::Lease::Lease(Pool& pool) : pool_(pool), lock_(pool.lease_mutex_) {
  if (pool.cores_.empty()) return;
  const std::optional<double> lost_share = pool.caller_meter_.lost_share();
  if (lost_share && pool.is_contended(*lost_share)) pool.take_a_workers_core();
  // Even if it is there already: once another thread preempts it, the system may move it onto a worker's core.
  former_cores_ = allowed_cores();
  if (!former_cores_.empty()) pin(pthread_self(), {pool.cores_[0]});
  pool.caller_meter_.resume();
}

Pool::Lease::~Lease() {
  pool_.caller_meter_.pause();
  if (!former_cores_.empty()) pin(pthread_self(), former_cores_);
}

void Pool::reserve(int64_t bytes_per_thread, int64_t shared_bytes) {
  std::lock_guard lock(lease_mutex_);
  for (ThreadSlot& slot : slots_) slot.scratch.reserve(bytes_per_thread);
  shared_scratch_.reserve(shared_bytes);
}

void Pool::fork_and_join(TaskFunction function, const void* task) {
  task_function_ = function;
  task_ = task;
  gate_.add(one_task + gate_open);
  tasks_started_.add(1);
  function(task, 0, threads());
  gate_.add(-static_cast<int64_t>(gate_open));  // every item is taken, so a late worker would find nothing to do
  gate_.wait([](uint64_t gate) { return workers_within(gate) == 0; }, caller_spin_time, caller_meter_);
  for (ThreadSlot& slot : slots_) slot.taken.store(0, std::memory_order_relaxed);
}

// Enters the task, unless it has been closed.
bool Pool::try_join(uint64_t task_number) {
  const uint64_t open_for_task = task_number * one_task + gate_open;
  uint64_t gate = gate_.value();
  while (gate - workers_within(gate) == open_for_task) {
    if (gate_.compare_exchange(gate, gate + one_worker)) return true;
  }
  return false;
}

void Pool::worker_loop(int thread) {
  ContentionMeter meter;
  meter.resume();
  std::chrono::milliseconds backoff = shortest_backoff;
  uint64_t seen = 0;
  while (!stopping_) {
    seen = tasks_started_.wait([seen](uint64_t tasks) { return tasks != seen; }, worker_spin_time, meter);
    if (try_join(seen)) {
      task_function_(task_, thread, threads());
      gate_.add(-static_cast<int64_t>(one_worker));
    }
    const std::optional<double> lost_share = meter.lost_share();
    if (!lost_share) continue;
    if (!is_contended(*lost_share)) {
      backoff = shortest_backoff;
      continue;
    }
    meter.pause();
    back_off(thread, backoff);
    meter.resume();
    backoff = std::min(2 * backoff, longest_backoff);
  }
}

// All threads stall while one is away, and to do without it costs only its own part. So the more threads there are, the
// less time one may lose.
bool Pool::is_contended(double lost_share) const { return lost_share > std::max(0.7 / threads(), 0.1); }

void Pool::back_off(int thread, std::chrono::milliseconds time) {
  slots_[thread].backing_off = true;
  std::unique_lock lock(stop_mutex_);
  stopped_.wait_for(lock, time, [this] { return stopping_.load(); });
  slots_[thread].backing_off = false;
}

// The worker gets thread 0's core in exchange, where it will soon back off.
void Pool::take_a_workers_core() {
  for (int tried = 1; tried < threads(); ++tried) {
    last_swapped_ = last_swapped_ % (threads() - 1) + 1;
    if (slots_[last_swapped_].backing_off) continue;
    std::swap(cores_[0], cores_[last_swapped_]);
    pin(workers_[last_swapped_ - 1].native_handle(), {cores_[last_swapped_]});
    return;
  }
}

int64_t Pool::WorkQueue::next() {
  if (threads_ == 1) return next_item_ < items_ ? next_item_++ : -1;
  constexpr uint64_t one_from_front = 1, one_from_back = uint64_t{1} << 32;
  for (; emptied_shares_ < threads_; ++emptied_shares_) {
    const int owner = (thread_ + emptied_shares_) % threads_;
    const bool is_own = emptied_shares_ == 0;
    const Range share = Range{0, items_}.share(threads_, owner);
    const uint64_t taken =
        pool_.slots_[owner].taken.fetch_add(is_own ? one_from_front : one_from_back, std::memory_order_relaxed);
    const int64_t from_front = taken % one_from_back;
    const int64_t from_back = taken / one_from_back;
    if (from_front + from_back < share.size()) return is_own ? share.start + from_front : share.stop - 1 - from_back;
  }
  return -1;
}

}  // namespace seamline
