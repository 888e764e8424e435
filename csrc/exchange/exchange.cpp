#include "exchange/exchange.h"

#include <functional>
#include <stdexcept>

namespace seamline {
namespace {

std::string rows_text(int64_t rows, int64_t row_bytes) {
  return std::to_string(rows) + (rows == 1 ? " row of " : " rows of ") + std::to_string(row_bytes) + " bytes";
}

}  // namespace

Exchange::Exchange(Route route, int64_t row_bytes)
    : route_(std::move(route)),
      mailbox_(*route_.mailbox),
      row_bytes_(row_bytes),
      parts_(route_.senders.size()),
      tag_(std::hash<std::string>()(route_.name)) {}

void Exchange::post() {
  for (size_t receiver = 0; receiver < route_.receivers.size(); ++receiver) {
    const Range rows = rows_for(receiver);
    const int64_t first_row = Mailbox::payload(message_) + (rows.start - sent_.start) * row_bytes_;
    mailbox_.post(route_.lane, route_.receivers[receiver], {message_, first_row, rows.size(), row_bytes_, tag_});
  }
  mailbox_.wake(route_.receivers);
}

bool Exchange::take_all() {
  for (; taken_ < parts_.size(); ++taken_) {
    const int sender = route_.senders[taken_];
    MessagePart& part = parts_[taken_];
    if (!mailbox_.take(route_.lane, sender, route_.name, part)) return false;
    if (part.tag != tag_) fail("but rank " + std::to_string(sender) + " is at " + mailbox_.name_of(part.message));
    check(taken_, part);
  }
  taken_ = 0;
  return true;
}

void Exchange::expect(int sender, const MessagePart& part, int64_t rows, int64_t row_bytes) const {
  if (part.rows == rows && part.row_bytes == row_bytes) return;
  fail("and expects " + rows_text(rows, row_bytes) + ", but rank " + std::to_string(route_.senders[sender]) + " sent " +
       rows_text(part.rows, part.row_bytes));
}

void Exchange::fail(const std::string& problem) const {
  throw std::runtime_error("Rank " + std::to_string(mailbox_.rank()) + " is at " + route_.name + ", " + problem + ".");
}

bool Exchange::start(Pool& pool) {
  if (route_.receivers.empty()) return true;
  sent_ = rows_to_send();
  message_ = mailbox_.allocate(route_.lane, sent_.size() * row_bytes_, route_.receivers.size(), route_.name);
  if (message_ < 0) return false;
  char* payload = mailbox_.at(Mailbox::payload(message_));
  for_rows(pool, sent_, row_bytes_, [&](int64_t row) { pack(row, payload + (row - sent_.start) * row_bytes_); });
  post();
  return true;
}

bool Exchange::finish(Pool& pool) {
  if (!arrived_) arrived_ = take_all();
  if (!arrived_) return false;
  if (!unpack(pool)) return false;
  arrived_ = false;
  for (size_t sender = 0; sender < parts_.size(); ++sender) {
    mailbox_.release(route_.senders[sender], parts_[sender].message);
  }
  return true;
}

class Exchange::HalfOp final : public Op {
 public:
  using Method = bool (Exchange::*)(Pool&);

  HalfOp(std::shared_ptr<Exchange> exchange, Method method) : exchange_(std::move(exchange)), method_(method) {}

  bool run(Pool& pool) override { return (*exchange_.*method_)(pool); }

 private:
  std::shared_ptr<Exchange> exchange_;
  Method method_;
};

std::shared_ptr<Op> Exchange::start_op(std::shared_ptr<Exchange> exchange) {
  return std::make_shared<HalfOp>(std::move(exchange), &Exchange::start);
}

std::shared_ptr<Op> Exchange::wait_op(std::shared_ptr<Exchange> exchange) {
  return std::make_shared<HalfOp>(std::move(exchange), &Exchange::finish);
}

}  // namespace seamline
