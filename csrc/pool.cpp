#include "pool.h"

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

// Long enough to span the Python between two steps, since waking a sleeper costs tens of microseconds.
constexpr auto worker_spin_time = 1000us;
// A worker that takes longer over its last item has probably lost its core, and may have ours.
constexpr auto caller_spin_time = 200us;
constexpr auto shortest_rest = 100ms, longest_rest = 1600ms;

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

void Signal::add(int64_t amount) {
  value_.fetch_add(amount);
  if (sleepers_.load() == 0) return;
  std::lock_guard lock(mutex_);
  changed_.notify_all();
}

template <typename Reached>
uint64_t Signal::await(const Reached& reached, std::chrono::microseconds spin_time, ContentionMeter& meter) {
  constexpr int spins_per_look_at_clock = 64;
  uint64_t seen = value();
  if (reached(seen)) return seen;
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  do {
    for (int spin = 0; spin < spins_per_look_at_clock; ++spin) {
      if (reached(seen = value())) return seen;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  meter.pause();
  std::unique_lock lock(mutex_);
  sleepers_.fetch_add(1);
  changed_.wait(lock, [&] { return reached(seen = value()); });
  sleepers_.fetch_sub(1);
  meter.resume();
  return seen;
}

Pool::Pool(int threads, std::vector<int> cores) : seats_(std::max(threads, 0)) {
  if (threads < 1) throw std::invalid_argument("A pool needs at least one thread.");
  for (int index = 0; index < threads && !cores.empty(); ++index) cores_.push_back(cores[index % cores.size()]);
  try {
    for (int index = 1; index < threads; ++index) {
      workers_.emplace_back([this, index] { serve(index); });
      if (!cores_.empty()) pin(workers_.back().native_handle(), {cores_[index]});
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(resting_);
    stopping_ = true;
  }
  stopped_.notify_all();
  started_.add(1);
  for (std::thread& worker : workers_) worker.join();
}

Pool::Lease::Lease(Pool& pool) : pool_(pool), lock_(pool.leased_) {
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
  std::lock_guard lock(leased_);
  for (Seat& seat : seats_) seat.scratch.reserve(bytes_per_thread);
  shared_.reserve(shared_bytes);
}

void Pool::fork_and_join(Call call, const void* task) {
  call_ = call;
  task_ = task;
  gate_.add(one_task + gate_open);
  started_.add(1);
  call(task, {0, threads()});
  gate_.add(-static_cast<int64_t>(gate_open));  // every item is taken, so a late worker would find nothing to do
  gate_.await([](uint64_t gate) { return workers_within(gate) == 0; }, caller_spin_time, caller_meter_);
  for (Seat& seat : seats_) seat.taken.store(0, std::memory_order_relaxed);
}

// Enters the task, unless it has been closed.
bool Pool::join(uint64_t task_number) {
  uint64_t gate = gate_.value();
  while (gate - workers_within(gate) == task_number * one_task + gate_open)
    if (gate_.compare_exchange(gate, gate + one_worker)) return true;
  return false;
}

void Pool::serve(int index) {
  ContentionMeter meter;
  meter.resume();
  std::chrono::milliseconds rest = shortest_rest;
  for (uint64_t seen = 0; !stopping_;) {
    seen = started_.await([seen](uint64_t tasks) { return tasks != seen; }, worker_spin_time, meter);
    if (join(seen)) {
      call_(task_, {index, threads()});
      gate_.add(-static_cast<int64_t>(one_worker));
    }
    const std::optional<double> lost_share = meter.lost_share();
    if (!lost_share) continue;
    if (!is_contended(*lost_share)) {
      rest = shortest_rest;
      continue;
    }
    meter.pause();
    sit_out(index, rest);
    meter.resume();
    rest = std::min(2 * rest, longest_rest);
  }
}

// All threads stall while one is away, and to do without it costs only its own part. So the more threads there are, the
// less time one may lose.
bool Pool::is_contended(double lost_share) const { return lost_share > std::max(0.7 / threads(), 0.1); }

void Pool::sit_out(int index, std::chrono::milliseconds time) {
  seats_[index].sits_out = true;
  std::unique_lock lock(resting_);
  stopped_.wait_for(lock, time, [this] { return stopping_.load(); });
  seats_[index].sits_out = false;
}

// The worker gets thread 0's core in exchange, where it will soon sit out.
void Pool::take_a_workers_core() {
  for (int tried = 1; tried < threads(); ++tried) {
    last_swapped_ = last_swapped_ % (threads() - 1) + 1;
    if (seats_[last_swapped_].sits_out) continue;
    std::swap(cores_[0], cores_[last_swapped_]);
    pin(workers_[last_swapped_ - 1].native_handle(), {cores_[last_swapped_]});
    return;
  }
}

int64_t Pool::Claims::next() {
  if (threads_ == 1) return dealt_ < items_ ? dealt_++ : -1;
  for (; emptied_ < threads_; ++emptied_) {
    const int owner = (thread_ + emptied_) % threads_;
    const bool own = emptied_ == 0;
    const int64_t start = items_ * owner / threads_, stop = items_ * (owner + 1) / threads_;
    std::atomic<uint64_t>& count = pool_.seats_[owner].taken;
    const uint64_t taken = count.fetch_add(own ? 1 : uint64_t{1} << 32, std::memory_order_relaxed);
    const int64_t front = taken & 0xffffffff, back = taken >> 32;
    if (front + back < stop - start) return own ? start + front : stop - 1 - back;
  }
  return -1;
}

}  // namespace seamline
