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

#include "arena.h"

namespace seamline {

// What a rank does when a peer has not got there yet.
enum class Waiting {
  give_up,  // the peer runs on this thread, so return
  spin,     // the peer has a core of its own
  yield,    // the peer may need this core
};

// Consecutive dense rows of a message.
struct Part {
  int64_t message;  // offsets within the segment
  int64_t first_row;
  int64_t rows, row_bytes;
  uint64_t tag;  // a hash of the exchange's name, to tell that both sides mean the same one
};

// One rank's end of a segment. Only one thread at a time may use it.
class Mailbox {
 public:
  static constexpr int64_t stand_bytes = 256;  // as in transport/status_table.py
  static constexpr int posts_per_message = 2;  // at most, to one receiver

  struct Shape {
    int64_t ranks, lanes, message_bytes;

    int64_t outbox_bytes() const;
    int64_t outboxes_at() const;
    int64_t segment_bytes() const { return outboxes_at() + ranks * lanes * outbox_bytes(); }
  };

  // `segment` starts out as zeros. `stand` is where this rank tells its supervisor which exchange it has reached.
  Mailbox(Shape shape, char* segment, int rank, char* stand, Waiting waiting);

  const Shape& shape() const { return shape_; }
  int rank() const { return rank_; }
  // Grows whenever this rank does something that another may be waiting for.
  uint64_t moves() const { return moves_; }

  // Room in the outbox for `bytes` that `readers` ranks will read, or a negative number on giving up.
  int64_t claim(int lane, int64_t bytes, int readers, const std::string& name);
  char* at(int64_t offset) const { return segment_ + offset; }
  static int64_t payload(int64_t message) { return message + sizeof(Envelope); }
  std::string name_of(int64_t message) const { return envelope(message).name; }

  void post(int lane, int receiver, const Part& part);
  void wake(std::span<const int> receivers);  // after posting to them

  // The next part from `sender`, or false on giving up.
  bool take(int lane, int sender, const std::string& name, Part& part);
  void release(int sender, int64_t message);

 private:
  // An outbox holds this many messages of full size, or that many small ones. When it is full the sender waits,
  // which cannot deadlock: whoever has yet to read them needs nothing more from the sender in order to do so.
  static constexpr int full_messages = 4, most_messages = 16;
  static constexpr int queue_depth = most_messages * posts_per_message;  // so that a queue never overflows

  struct alignas(cache_line) Bell {
    std::atomic<uint32_t> asleep_for;  // 0 when awake, or a sender's rank plus one, or `room`
  };
  struct alignas(cache_line) Header {
    std::atomic<uint32_t> number;  // from 1, within its queue. Writing it publishes the rest
    Part part;
  };
  struct Envelope {
    alignas(cache_line) std::atomic<int32_t> readers;  // that have yet to release it
    alignas(cache_line) char name[stand_bytes];        // read only to explain a mismatch
  };
  struct Extent {
    int64_t start, stop;
  };

  Bell& bell(int rank) const { return reinterpret_cast<Bell*>(segment_)[rank]; }
  Header& header(int lane, int sender, int receiver, uint32_t number) const;
  Envelope& envelope(int64_t message) const { return *reinterpret_cast<Envelope*>(segment_ + message); }

  int64_t find_room(int lane, int64_t bytes);
  template <typename Ready>
  bool await(uint32_t cause, const std::string& name, const Ready& ready);
  void ring(int rank, uint32_t cause);

  Shape shape_;
  char* segment_;
  int rank_;
  char* stand_;
  Waiting waiting_;
  uint64_t moves_ = 0;
  std::vector<uint32_t> posted_, taken_;     // by lane, then peer
  std::vector<std::vector<Extent>> unread_;  // by lane: the messages in the outbox, by ascending address
};

}  // namespace seamline
