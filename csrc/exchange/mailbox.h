// Messages between the ranks of one replica, through a segment of memory that all of them map.
//
// A sender writes a message once, into its own outbox, and posts each receiver a header that points to its part.
// Receivers read it in place. The last of them to finish frees it for the sender to use again.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/sizes.h"

namespace seamline {

// What a rank does when a peer has not got there yet.
enum class Waiting {
  give_up,  // the peer runs on this thread, so return
  spin,     // the peer has a core of its own
  yield,    // the peer may need this core
};

// Consecutive dense rows of a message.
struct MessagePart {
  int64_t message;  // offsets within the segment
  int64_t first_row;
  int64_t rows, row_bytes;
  uint64_t tag;  // a hash of the exchange's name, to tell that both sides mean the same one
};

// One rank's end of a segment. Only one thread at a time may use it.
class Mailbox {
 public:
  static constexpr int64_t status_bytes = 256;  // as in transport/status_table.py
  static constexpr int posts_per_message = 2;   // at most, to one receiver

  struct Shape {
    int64_t ranks, lanes, message_bytes;

    int64_t outbox_bytes() const;
    int64_t outboxes_offset() const;
    int64_t segment_bytes() const { return outboxes_offset() + ranks * lanes * outbox_bytes(); }
  };

  // `segment` starts out as zeros. In `status` this rank tells its supervisor which exchange it has reached.
  Mailbox(Shape shape, char* segment, int rank, char* status, Waiting waiting);

  const Shape& shape() const { return shape_; }
  int rank() const { return rank_; }
  // Grows whenever this rank does something that another may be waiting for.
  uint64_t moves() const { return moves_; }

  // Room in the outbox for `bytes` that `readers` ranks will read, or a negative number on giving up.
  int64_t allocate(int lane, int64_t bytes, int readers, const std::string& name);
  char* at(int64_t offset) const { return segment_ + offset; }
  static int64_t payload(int64_t message) { return message + sizeof(Envelope); }
  std::string name_of(int64_t message) const { return envelope(message).name; }

  void post(int lane, int receiver, const MessagePart& part);
  void wake(std::span<const int> receivers);  // after posting to them

  // The next part from `sender`, or false on giving up.
  bool take(int lane, int sender, const std::string& name, MessagePart& part);
  void release(int sender, int64_t message);

 private:
  // An outbox holds `max_full_messages` of full size, or `max_messages` small ones. When it is full the sender waits,
  // which cannot deadlock: whoever has yet to read them needs nothing more from the sender in order to do so.
  static constexpr int max_full_messages = 4, max_messages = 16;
  static constexpr int queue_depth = max_messages * posts_per_message;  // so that a queue never overflows

  // Says what a sleeping rank waits for. It is the word that the rank sleeps on.
  struct alignas(cache_line) WakeFlag {
    std::atomic<uint32_t> asleep_for;  // 0 when awake, or a sender's rank plus one, or `outbox_space`
  };
  struct alignas(cache_line) Header {
    std::atomic<uint32_t> number;  // from 1, within its queue. Writing it publishes the rest
    MessagePart part;
  };
  // Lies before each message's payload.
  struct Envelope {
    alignas(cache_line) std::atomic<int32_t> readers;  // that have yet to release it
    alignas(cache_line) char name[status_bytes];       // read only to explain a mismatch
  };

  WakeFlag& wake_flag(int rank) const { return reinterpret_cast<WakeFlag*>(segment_)[rank]; }
  Header& header(int lane, int sender, int receiver, uint32_t number) const;
  Envelope& envelope(int64_t message) const { return *reinterpret_cast<Envelope*>(segment_ + message); }

  int64_t find_space(int lane, int64_t bytes);
  template <typename Ready>
  bool wait_until(uint32_t cause, const std::string& name, const Ready& ready);
  void wake_if_asleep_for(int rank, uint32_t cause);

  Shape shape_;
  char* segment_;
  int rank_;
  char* status_;
  Waiting waiting_;
  uint64_t moves_ = 0;
  std::vector<uint32_t> posted_, taken_;    // by lane, then peer
  std::vector<std::vector<Range>> unread_;  // by lane: the messages in the outbox, by ascending address
};

}  // namespace seamline
