// An exchange as two ops. The first writes this rank's rows to its outbox, and the second reads its peers'.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "exchange/mailbox.h"
#include "runtime/op.h"
#include "runtime/pool.h"

namespace seamline {

// Who takes part in an exchange.
struct Route {
  std::shared_ptr<Mailbox> mailbox;
  std::vector<int> receivers, senders;  // whom this rank posts to and takes from, in rank order
  int lane;
  std::string name;  // the same on all members, and on no other exchange
};

// Holds the protocol. A collective says what goes to whom, and what becomes of the parts that arrive.
class Exchange {
 public:
  Exchange(Route route, int64_t row_bytes);
  virtual ~Exchange() = default;

  static std::shared_ptr<Op> start_op(std::shared_ptr<Exchange> exchange);
  static std::shared_ptr<Op> wait_op(std::shared_ptr<Exchange> exchange);

 protected:
  // These run on one thread, and may throw.
  virtual Range rows_to_send() = 0;
  virtual void check(int sender, const MessagePart& part) const = 0;
  // All parts are here. It may give up for now, as an op may.
  virtual bool unpack(Pool& pool) = 0;

  virtual Range rows_for(int /*receiver*/) const { return sent_; }
  // Writes one row into the message, on any thread.
  virtual void pack(int64_t row, char* to) const = 0;

  // Shares body(row) among the threads, if that is worth waking them.
  template <typename Body>
  void for_rows(Pool& pool, Range rows, int64_t bytes_per_row, const Body& body) const {
    constexpr int64_t bytes_per_nanosecond = 10;
    pool.for_each(rows.size(), rows.size() * bytes_per_row / bytes_per_nanosecond,
                  [&](int64_t index, char*) { body(rows.start + index); });
  }

  char* row_of(const MessagePart& part, int64_t row) const {
    return mailbox_.at(part.first_row + row * part.row_bytes);
  }
  // Fails unless the part has that shape.
  void expect(int sender, const MessagePart& part, int64_t rows, int64_t row_bytes) const;
  [[noreturn]] void fail(const std::string& problem) const;

  // Posts the message to every receiver.
  void post();
  // Takes a part from every sender, going on where it last gave up.
  bool take_all();

  const Route route_;
  Mailbox& mailbox_;
  const int64_t row_bytes_;
  std::vector<MessagePart> parts_;  // by sender

 private:
  class HalfOp;

  bool start(Pool& pool);
  bool finish(Pool& pool);

  const uint64_t tag_;
  Range sent_{};
  int64_t message_ = -1;
  size_t taken_ = 0;
  bool arrived_ = false;
};

}  // namespace seamline
