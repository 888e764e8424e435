#include "pool.h"

#include <chrono>
#include <stdexcept>

#ifdef __linux__
#include <sched.h>
#endif

namespace seamline {
namespace {

constexpr int spins = 256;
// Long enough to span the Python between two steps, since waking a sleeper costs tens of microseconds.
constexpr auto patience = std::chrono::milliseconds(1);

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
void pin(const std::vector<int>& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int core : cores) CPU_SET(core, &set);
  sched_setaffinity(0, sizeof set, &set);
}
#else
std::vector<int> allowed_cores() { return {}; }
void pin(const std::vector<int>&) {}
#endif

}  // namespace

void Signal::advance() {
  value_.fetch_add(1);
  if (sleepers_.load() == 0) return;
  std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void Signal::await(uint32_t target) {
  const auto reached = [&] { return static_cast<int32_t>(value_.load() - target) >= 0; };
  for (int spin = 0; spin < spins; ++spin) {
    if (reached()) return;
    relax();
  }
  // Yielding lets the awaited thread run when threads outnumber cores.
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (std::chrono::steady_clock::now() < deadline) {
    if (reached()) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  sleepers_.fetch_add(1);
  changed_.wait(lock, reached);
  sleepers_.fetch_sub(1);
}

Pool::Pool(int threads, std::vector<int> cores) : cores_(std::move(cores)), seats_(std::max(threads, 0)) {
  if (threads < 1) throw std::invalid_argument("A pool needs at least one thread.");
  try {
    for (int index = 1; index < threads; ++index) workers_.emplace_back([this, index] { serve(index); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  call_ = nullptr;
  started_.advance();
  for (std::thread& worker : workers_) worker.join();
}

Pool::Lease::Lease(Pool& pool) : lock_(pool.leased_) {
  // Even if it is there already: once another thread preempts it, the system may move it onto a worker's core.
  if (pool.cores_.empty()) return;
  former_cores_ = allowed_cores();
  if (!former_cores_.empty()) pin({pool.cores_[0]});
}

Pool::Lease::~Lease() {
  if (!former_cores_.empty()) pin(former_cores_);
}

void Pool::reserve(int64_t bytes_per_thread, int64_t shared_bytes) {
  std::lock_guard lock(leased_);
  for (Seat& seat : seats_) seat.scratch.reserve(bytes_per_thread);
  shared_.reserve(shared_bytes);
}

void Pool::fork_and_join(Call call, const void* task) {
  const uint32_t all_finished = finished_.value() + threads() - 1;
  call_ = call;
  task_ = task;
  turn_ ^= 1;
  started_.advance();
  take_part(0);
  finished_.await(all_finished);
}

void Pool::take_part(int index) {
  seats_[index].taken[turn_ ^ 1].count.store(0, std::memory_order_relaxed);
  call_(task_, {index, threads()});
}

void Pool::serve(int index) {
  if (!cores_.empty()) pin({cores_[index % cores_.size()]});
  for (uint32_t task = 1;; ++task) {
    started_.await(task);
    if (!call_) return;
    take_part(index);
    finished_.advance();
  }
}

int64_t Pool::Claims::next() {
  if (threads_ == 1) return dealt_ < items_ ? dealt_++ : -1;
  for (; emptied_ < threads_; ++emptied_) {
    const int owner = (thread_ + emptied_) % threads_;
    const bool own = emptied_ == 0;
    const int64_t start = items_ * owner / threads_, stop = items_ * (owner + 1) / threads_;
    std::atomic<uint64_t>& count = pool_.seats_[owner].taken[pool_.turn_].count;
    const uint64_t taken = count.fetch_add(own ? 1 : uint64_t{1} << 32, std::memory_order_relaxed);
    const int64_t front = taken & 0xffffffff, back = taken >> 32;
    if (front + back < stop - start) return own ? start + front : stop - 1 - back;
  }
  return -1;
}

}  // namespace seamline
