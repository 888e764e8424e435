#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "check.h"
#include "runtime/pool.h"

namespace seamline {

namespace {

constexpr int64_t worth_sharing = 1'000'000;

void check_each_item_runs_once(Pool& pool, int items) {
  std::vector<int> visits(items);
  pool.for_each(items, worth_sharing, [&](int64_t item, char*) { ++visits[item]; });
  CHECK(std::ranges::count(visits, 1) == items);
}

void test_threads_that_have_gone_to_sleep() {
  for (int threads : {1, 2, 5}) {
    Pool pool(threads);
    const Pool::Lease lease(pool);
    for (int items = 0; items < 100; ++items) {
      check_each_item_runs_once(pool, items);
      if (items % 25 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
}

// All on one core, for so long that workers come late, are preempted, back off, and trade cores with thread 0.
void test_threads_that_lose_their_core() {
  Pool pool(4, {sched_getcpu()});
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(600);
  while (std::chrono::steady_clock::now() < end) {
    const Pool::Lease lease(pool);
    for (int items = 0; items < 100; ++items) check_each_item_runs_once(pool, items);
  }
}

}  // namespace

void test_pool() {
  test_threads_that_have_gone_to_sleep();
  test_threads_that_lose_their_core();
}

}  // namespace seamline
