#include "exchange/collectives.h"

#include <algorithm>
#include <cstring>

namespace seamline {
namespace {

// What the collectives share: they send rows of one buffer, and copy or sum the rows that arrive.
class Collective : public Exchange {
 public:
  Collective(Route route, Rows x)
      : Exchange(std::move(route), x.head_bytes()),
        x_(x),
        own_index_(std::ranges::find(route_.senders, mailbox_.rank()) - route_.senders.begin()) {}

 protected:
  Range rows_to_send() override { return {0, x_.live()}; }
  void pack(int64_t row, char* to) const override { std::memcpy(to, x_.at<char>(row), row_bytes_); }

  int members() const { return parts_.size(); }

  // All members' rows, once it is sure that the edges ascend and lie within `buffer`.
  Range checked_rows(const Edges& edges, const Rows& buffer) const {
    bool ascend = edges[0] >= 0;
    for (int member = 0; member < members(); ++member) {
      if (edges.of(member).size() < 0) ascend = false;
    }
    if (!ascend) fail("with edges that do not ascend from zero or above");
    require_capacity(buffer, edges[members()]);
    return {edges[0], edges[members()]};
  }

  void require_capacity(const Rows& buffer, int64_t rows) const {
    if (rows <= buffer.capacity) return;
    fail("with " + std::to_string(rows) + " rows for a buffer of " + std::to_string(buffer.capacity));
  }

  // A part goes to the rows of `out` from `first` on, `offset` bytes into each.
  void copy(const MessagePart& part, const Rows& out, int64_t first, int64_t offset, Pool& pool) const {
    for_rows(pool, {0, part.rows}, part.row_bytes,
             [&](int64_t row) { std::memcpy(out.at<char>(first + row) + offset, row_of(part, row), part.row_bytes); });
  }

  // Sums one row of every part, with `own` in place of this member's, and then rounds it to `dtype`.
  // `out` may be any of the addends.
  void sum(int64_t row, const char* own, char* out, Dtype dtype) const {
    if (x_.dtype == Dtype::float32) return sum<float>(row, own, reinterpret_cast<float*>(out));
    if (dtype == Dtype::float32) return sum<double>(row, own, reinterpret_cast<float*>(out));
    sum<double>(row, own, reinterpret_cast<double*>(out));
  }

  const Rows x_;
  const int own_index_;  // this member's, among the senders

 private:
  template <typename T, typename Out>
  void sum(int64_t row, const char* own, Out* out) const {
    constexpr int64_t block = 2 * cache_line / sizeof(T);  // small enough to stay in registers
    const int64_t whole = x_.width / block * block;
    for (int64_t column = 0; column < whole; column += block) sum_block<T, block>(row, own, column, out);
    for (int64_t column = whole; column < x_.width; ++column) sum_block<T, 1>(row, own, column, out);
  }

  template <typename T, int64_t block, typename Out>
  void sum_block(int64_t row, const char* own, int64_t column, Out* out) const {
    const auto addend_of = [&](int member) {
      const char* addend_row = member == own_index_ ? own : row_of(parts_[member], row);
      const char* addend = addend_row + column * sizeof(T);
      for (int64_t line = 0; line < block * int64_t{sizeof(T)}; line += cache_line)
        __builtin_prefetch(addend + prefetch_bytes + line);
      return reinterpret_cast<const T*>(addend);
    };
    T total[block];
    std::copy_n(addend_of(0), block, total);
    for (int member = 1; member < members(); ++member) {
      const T* addend = addend_of(member);
      for (int64_t i = 0; i < block; ++i) total[i] += addend[i];
    }
    for (int64_t i = 0; i < block; ++i) out[column + i] = static_cast<Out>(total[i]);
  }

  static constexpr int64_t prefetch_bytes = 2048;  // a line in another core's cache is slow to come
};

// A few rows take one round of waiting, in which every member reads every other's. Many rows take two: each member
// sums only its share of them, into the gap that it left for them in its message, and posts that again.
class AllReduce : public Collective {
 public:
  AllReduce(Route route, Rows x, std::optional<AddNorm> then)
      : Collective(std::move(route), x), then_(then), total_dtype_(then ? Dtype::float32 : x.dtype) {}

 protected:
  virtual const char* own_addend(int64_t row) const { return x_.at<char>(row); }

 private:
  Range rows_to_send() override {
    all_rows_ = Collective::rows_to_send();
    const int64_t peers_bytes = (members() - 1) * all_rows_.size() * row_bytes_;
    const bool two_rounds = all_rows_.size() > 1 && peers_bytes >= two_round_bytes;
    own_share_ = two_rounds ? std::optional(all_rows_.share(members(), own_index_)) : std::nullopt;
    if (then_) {
      require_capacity(then_->residual, all_rows_.size());
      require_capacity(then_->out, all_rows_.size());
    }
    return all_rows_;
  }

  void pack(int64_t row, char* to) const override {
    if (!own_share_ || !own_share_->contains(row)) Collective::pack(row, to);
  }

  void check(int sender, const MessagePart& part) const override { expect(sender, part, all_rows_.size(), row_bytes_); }

  bool unpack(Pool& pool) override {
    if (!second_round_) {
      for_rows(pool, own_share_.value_or(all_rows_), members() * row_bytes_, [&](int64_t row) {
        char* total = own_share_ ? row_of(parts_[own_index_], row) : x_.at<char>(row);
        sum(row, own_addend(row), total, total_dtype_);
        deliver(row, total);
      });
      if (!own_share_) return true;
      post();
    }
    second_round_ = true;
    if (!take_all()) return false;
    second_round_ = false;
    for (int member = 0; member < members(); ++member) {
      if (member == own_index_) continue;
      for_rows(pool, all_rows_.share(members(), member), row_bytes_,
               [&](int64_t row) { deliver(row, row_of(parts_[member], row)); });
    }
    return true;
  }

  void deliver(int64_t row, const char* total) const {
    if (then_) return row_routines().add_norm(total, total_dtype_, *then_, row);
    if (total != x_.at<char>(row)) std::memcpy(x_.at<char>(row), total, row_bytes_);
  }

  static constexpr int64_t two_round_bytes = 32 << 10;

  const std::optional<AddNorm> then_;
  const Dtype total_dtype_;  // the add would round a float64 total anyway, so a fusion sends half the bytes back
  Range all_rows_{};
  std::optional<Range> own_share_;  // the share that this member sums, if there are two rounds
  bool second_round_ = false;
};

// Finalizes straight into the outbox. The experts' outputs are then spent, so each row's first one holds its sum.
class FinalizeAllReduce final : public AllReduce {
 public:
  FinalizeAllReduce(Route route, Unfinalized x, std::optional<Rows> plus, AddNorm then)
      : AllReduce(std::move(route), x.parts, then), unfinalized_(x), plus_(plus) {}

 private:
  void pack(int64_t row, char* to) const override {
    row_routines().finalize(unfinalized_, row, plus_ ? plus_->at<char>(row) : nullptr, to);
  }
  const char* own_addend(int64_t row) const override { return row_of(parts_[own_index_], row); }

  const Unfinalized unfinalized_;
  const std::optional<Rows> plus_;
};

// Sends each member its own rows of x.
class Scatter : public Collective {
 public:
  Scatter(Route route, Rows x, Edges edges, Rows out) : Collective(std::move(route), x), edges_(edges), out_(out) {}

 protected:
  Range rows_to_send() override { return checked_rows(edges_, x_); }
  Range rows_for(int receiver) const override { return edges_.of(receiver); }

  int64_t own_rows() const {
    const int64_t rows = edges_.of(own_index_).size();
    require_capacity(out_, rows);
    return rows;
  }

  const Edges edges_;
  const Rows out_;
};

class ReduceScatter final : public Scatter {
 public:
  using Scatter::Scatter;

 private:
  void check(int sender, const MessagePart& part) const override { expect(sender, part, own_rows(), row_bytes_); }

  bool unpack(Pool& pool) override {
    for_rows(pool, {0, own_rows()}, members() * row_bytes_,
             [&](int64_t row) { sum(row, row_of(parts_[own_index_], row), out_.at<char>(row), x_.dtype); });
    return true;
  }
};

class AllToAll final : public Scatter {
 public:
  AllToAll(Route route, Rows x, Edges edges, Rows out, Edges out_edges)
      : Scatter(std::move(route), x, edges, out), out_edges_(out_edges) {}

 private:
  void check(int sender, const MessagePart& part) const override { expect(sender, part, part.rows, row_bytes_); }

  bool unpack(Pool& pool) override {
    out_edges_[0] = 0;
    for (int member = 0; member < members(); ++member)
      out_edges_[member + 1] = out_edges_[member] + parts_[member].rows;
    require_capacity(out_, out_edges_[members()]);
    for (int member = 0; member < members(); ++member) copy(parts_[member], out_, out_edges_[member], 0, pool);
    return true;
  }

  const Edges out_edges_;
};

class ColumnsToHomes final : public Scatter {
 public:
  ColumnsToHomes(Route route, Rows x, Edges edges, std::vector<Range> columns, Rows out)
      : Scatter(std::move(route), x, edges, out), columns_(std::move(columns)) {}

 private:
  void check(int sender, const MessagePart& part) const override {
    expect(sender, part, own_rows(), columns_[sender].size() * item_bytes(out_.dtype));
  }

  bool unpack(Pool& pool) override {
    for (int member = 0; member < members(); ++member) {
      copy(parts_[member], out_, 0, columns_[member].start * item_bytes(out_.dtype), pool);
    }
    return true;
  }

  const std::vector<Range> columns_;
};

class AllGather final : public Collective {
 public:
  AllGather(Route route, Rows x, Edges edges, Rows out) : Collective(std::move(route), x), edges_(edges), out_(out) {}

 private:
  void check(int sender, const MessagePart& part) const override {
    expect(sender, part, edges_.of(sender).size(), row_bytes_);
  }

  bool unpack(Pool& pool) override {
    checked_rows(edges_, out_);
    for (int member = 0; member < members(); ++member) copy(parts_[member], out_, edges_[member], 0, pool);
    return true;
  }

  const Edges edges_;
  const Rows out_;
};

class HandOver final : public Collective {
 public:
  using Collective::Collective;

 private:
  void check(int sender, const MessagePart& part) const override { expect(sender, part, x_.live(), row_bytes_); }

  bool unpack(Pool& pool) override {
    for (const MessagePart& part : parts_) copy(part, x_, 0, 0, pool);
    return true;
  }
};

}  // namespace

std::shared_ptr<Exchange> all_reduce(Route route, Rows x, std::optional<AddNorm> then) {
  return std::make_shared<AllReduce>(std::move(route), x, then);
}

std::shared_ptr<Exchange> finalize_all_reduce(Route route, Unfinalized x, std::optional<Rows> plus, AddNorm then) {
  return std::make_shared<FinalizeAllReduce>(std::move(route), x, plus, then);
}

std::shared_ptr<Exchange> reduce_scatter(Route route, Rows x, Edges edges, Rows out) {
  return std::make_shared<ReduceScatter>(std::move(route), x, edges, out);
}

std::shared_ptr<Exchange> all_gather(Route route, Rows x, Edges edges, Rows out) {
  return std::make_shared<AllGather>(std::move(route), x, edges, out);
}

std::shared_ptr<Exchange> all_to_all(Route route, Rows x, Edges edges, Rows out, Edges out_edges) {
  return std::make_shared<AllToAll>(std::move(route), x, edges, out, out_edges);
}

std::shared_ptr<Exchange> columns_to_homes(Route route, Rows x, Edges edges, std::vector<Range> columns, Rows out) {
  return std::make_shared<ColumnsToHomes>(std::move(route), x, edges, std::move(columns), out);
}

std::shared_ptr<Exchange> hand_over(Route route, Rows rows) {
  return std::make_shared<HandOver>(std::move(route), rows);
}

}  // namespace seamline
