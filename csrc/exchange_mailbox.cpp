#include "exchange_mailbox.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>

#include "pool.h"

namespace seamline {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t page_bytes = 4096;
constexpr uint32_t room = UINT32_MAX;
constexpr char stand_waiting = 1, stand_past = 2;

// Ranks in step reach an exchange within microseconds of each other, and waking a sleeper costs tens of them.
constexpr auto awake_time = std::chrono::microseconds(1000);

// std::atomic::wait would do, but that it cannot be woken from another process.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

void copy_name(const std::string& name, char* to, size_t capacity) { to[name.copy(to, capacity - 1)] = 0; }

}  // namespace

// The segment holds a bell for each rank, a queue of headers for each lane and pair of ranks, and an outbox for each
// rank and lane. It is sparse: only the pages that messages have reached take memory.
int64_t Mailbox::Shape::outboxes_at() const {
  return round_up(ranks * sizeof(Bell) + lanes * ranks * ranks * queue_depth * sizeof(Header), page_bytes);
}

int64_t Mailbox::Shape::outbox_bytes() const { return full_messages * round_up(payload(message_bytes), page_bytes); }

Mailbox::Mailbox(Shape shape, char* segment, int rank, char* stand, Waiting waiting)
    : shape_(shape),
      segment_(segment),
      rank_(rank),
      stand_(stand),
      waiting_(waiting),
      posted_(shape.lanes * shape.ranks),
      taken_(shape.lanes * shape.ranks),
      unread_(shape.lanes) {}

Mailbox::Header& Mailbox::header(int lane, int sender, int receiver, uint32_t number) const {
  Header* headers = reinterpret_cast<Header*>(segment_ + shape_.ranks * sizeof(Bell));
  return headers[((lane * shape_.ranks + sender) * shape_.ranks + receiver) * queue_depth + number % queue_depth];
}

int64_t Mailbox::claim(int lane, int64_t bytes, int readers, const std::string& name) {
  if (bytes > shape_.message_bytes) {
    throw std::runtime_error("Rank " + std::to_string(rank_) + " has " + std::to_string(bytes) + " bytes for " + name +
                             ", but the plan allows a message only " + std::to_string(shape_.message_bytes) + ".");
  }
  copy_name(name, stand_ + 1, stand_bytes - 1);
  stand_[0] = stand_past;
  int64_t message;
  if (!await(room, name, [&] { return (message = find_room(lane, round_up(payload(bytes), cache_line))) >= 0; })) {
    return -1;
  }
  envelope(message).readers.store(readers, std::memory_order_relaxed);
  copy_name(name, envelope(message).name, stand_bytes);
  return message;
}

// Takes the lowest gap that fits, so that the small messages of a decode step keep to a few cache lines.
int64_t Mailbox::find_room(int lane, int64_t bytes) {
  std::vector<Extent>& unread = unread_[lane];
  std::erase_if(unread, [&](Extent extent) { return envelope(extent.start).readers.load() == 0; });
  if (unread.size() == most_messages) return -1;
  const int64_t outbox = shape_.outboxes_at() + (rank_ * shape_.lanes + lane) * shape_.outbox_bytes();
  int64_t start = outbox;
  auto next = unread.begin();
  for (; next != unread.end() && next->start < start + bytes; ++next) start = next->stop;
  if (start + bytes > outbox + shape_.outbox_bytes()) return -1;
  unread.insert(next, {start, start + bytes});
  return start;
}

void Mailbox::post(int lane, int receiver, const Part& part) {
  const uint32_t number = ++posted_[lane * shape_.ranks + receiver];
  Header& slot = header(lane, rank_, receiver, number);
  slot.part = part;
  slot.number.store(number, std::memory_order_release);
  ++moves_;
}

void Mailbox::wake(std::span<const int> receivers) {
  // A sleeper sets its bell and then looks for a post; we post and then look at the bell. One of us sees the other.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int receiver : receivers) ring(receiver, rank_ + 1);
}

bool Mailbox::take(int lane, int sender, const std::string& name, Part& part) {
  uint32_t& taken = taken_[lane * shape_.ranks + sender];
  const Header& slot = header(lane, sender, rank_, taken + 1);
  if (!await(sender + 1, name, [&] { return slot.number.load() == taken + 1; })) return false;
  part = slot.part;
  ++taken;
  return true;
}

void Mailbox::release(int sender, int64_t message) {
  if (envelope(message).readers.fetch_sub(1) == 1) ring(sender, room);
  ++moves_;
}

void Mailbox::ring(int rank, uint32_t cause) {
  std::atomic<uint32_t>& asleep_for = bell(rank).asleep_for;
  if (asleep_for.load() == cause && asleep_for.compare_exchange_strong(cause, 0)) futex(asleep_for, FUTEX_WAKE, 1);
}

// `ready` is not called again once it has said yes.
template <typename Ready>
bool Mailbox::await(uint32_t cause, const std::string& name, const Ready& ready) {
  if (!ready()) {
    copy_name(name, stand_ + 1, stand_bytes - 1);
    stand_[0] = stand_waiting;
    if (waiting_ == Waiting::give_up) return false;

    std::atomic<uint32_t>& asleep_for = bell(rank_).asleep_for;
    const Clock::time_point began = Clock::now();
    do {
      const bool awake = Clock::now() - began < awake_time;
      if (awake && waiting_ == Waiting::spin) {
        relax();  // beside a busy process, to yield would give the core away for a whole time slice
      } else if (awake) {
        sched_yield();
      } else if (asleep_for.exchange(cause) == cause) {  // the bell was already set when we last looked
        futex(asleep_for, FUTEX_WAIT, cause);
      }
    } while (!ready());
    if (asleep_for.load(std::memory_order_relaxed)) asleep_for.store(0);
  }
  stand_[0] = stand_past;
  return true;
}

}  // namespace seamline
