#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "ripstop/transport.h"
#include "worker/session.h"

namespace ripstop {

/// An exchange, for as long as the coordinator sends nothing but its notes.
class OrderedParty : public Party {
 public:
  OrderedParty(Session& session, Exchange order)
      : session_(session),
        order_(std::move(order)),
        rank_(static_cast<std::uint32_t>(
            std::ranges::find(order_.ranks, session.link().welcome().worker) -
            order_.ranks.begin())) {}

  [[nodiscard]] std::uint64_t number() const override { return order_.party; }
  [[nodiscard]] std::uint32_t rank() const override { return rank_; }
  [[nodiscard]] std::uint32_t size() const override {
    return static_cast<std::uint32_t>(order_.ranks.size());
  }
  [[nodiscard]] const std::string& address() const override { return order_.address; }
  [[nodiscard]] std::span<const Holding> holdings() const override { return order_.holdings; }

  void post(const Field& note) override { session_.link().send(Post{order_.party, note}); }
  std::vector<Field> collect() override { return std::exchange(notes_, {}); }
  void blame(std::uint32_t rank) override { blamed = rank; }

  bool disbanded() override {
    while (!next) {
      std::optional<ToWorker> message = session_.link().poll();
      if (!message) return false;
      take(std::move(*message));
    }
    return true;
  }

  /// A message from the link.
  void take(ToWorker message) {
    if (auto* post = std::get_if<Post>(&message)) {
      if (post->party == order_.party) notes_.push_back(std::move(post->note));
    } else if (const auto* baton = std::get_if<Baton>(&message)) {
      if (on_baton) on_baton(*baton);
    } else {
      next = std::move(message);
    }
  }

  std::function<void(const Baton&)> on_baton;
  std::optional<ToWorker> next;  ///< The message that has ended it.
  std::optional<std::uint32_t> blamed;

 private:
  Session& session_;
  Exchange order_;
  std::uint32_t rank_;
  std::vector<Field> notes_;
};

}  // namespace ripstop
