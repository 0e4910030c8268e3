#include "federated/researcher.h"

#include <limits>
#include <utility>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr Millis kCheckInTime{100};
constexpr Millis kCancellingTime{1000};

}  // namespace

Researcher::Researcher(const std::filesystem::path& home, const std::string& name,
                       const Spool* spool)
    : profile_(home, Role::kResearcher, name), spool_(spool) {}

void Researcher::connect() {
  const auto allowance = [this](const Message& /*head*/) {
    return spool_ == nullptr ? 0 : std::numeric_limits<std::uint64_t>::max();
  };
  uplink_.emplace(
      loop_, profile_, spool_,
      Link::Events{
          .opened = [this] { attempt([&] { opened(); }); },
          .allowance = allowance,
          .received = [this](Message message) { attempt([&] { receive(std::move(message)); }); },
          .closed = [this](const WebSocket::Closure& why) { attempt([&] { closed(why); }); }});
}

Message Researcher::request(json::object head, const Files& parts,
                            std::chrono::duration<double> patience, const Observer& observer) {
  head["ticket"] = random_secret();
  head["patience_s"] = patience.count();
  json::object& ids = head["parts"].emplace_object();
  for (const auto& [name, blob] : parts) ids[name] = blob->id;
  Request& request = request_.emplace(Request{head, parts, observer});
  if (!uplink_) connect();
  attempt([&] { uplink_->send({head}); });

  EventLoop::Watch timer = loop_.every(kCheckInTime, [&] {
    attempt([&] {
      observer.check_in();
      if (request.lost_at && Clock::now() - *request.lost_at > patience) {
        throw Error(fmt::format("{} It has been away for {} s. Run again when it is back.",
                                request.loss, patience.count()));
      }
    });
  });
  if (!request.failure) loop_.run();
  timer.reset();

  Request ended = std::move(request);
  request_.reset();
  if (ended.failure) {
    cancel(head);
    std::rethrow_exception(ended.failure);
  }
  if (!ended.outcome->trouble.empty()) {
    throw StorageError("the round's result " + ended.outcome->trouble);
  }
  return std::move(*ended.outcome);
}

void Researcher::opened() {
  ever_online_ = true;
  request_->lost_at.reset();
  uplink_->send({request_->head});
}

void Researcher::receive(Message message) {
  if (message.at("ticket") != request_->head.at("ticket")) return;
  if (message.type() == "outcome") {
    request_->outcome = std::move(message);
    loop_.stop();
  } else if (message.type() == "need") {
    Message again{request_->head};
    for (const json::value& name : array_of(message.at("parts"))) {
      const auto part = request_->parts.find(string_of(name));
      if (part == request_->parts.end()) throw FormatError("the hub asks for an unknown part");
      again.files.insert(*part);
    }
    uplink_->send(std::move(again));
  } else {
    request_->observer.hear(message.head);
  }
}

void Researcher::closed(const WebSocket::Closure& closure) {
  if (closure.refused || !ever_online_) throw Error(closure.reason);
  request_->loss = closure.reason;
  if (request_->lost_at) return;
  request_->lost_at = Clock::now();
  request_->observer.hear({{"type", "notice"}, {"text", closure.reason + " Trying again."}});
}

void Researcher::attempt(const std::function<void()>& action) {
  if (!request_ || request_->failure || request_->outcome) return;
  try {
    action();
  } catch (...) {
    request_->failure = std::current_exception();
    loop_.stop();
  }
}

/// Spares the nodes their work. If it does not get through, the hub's patience ends the round.
void Researcher::cancel(const json::object& head) {
  if (uplink_->online() && head.contains("experiment")) {
    uplink_->send({{{"type", "cancel"},
                    {"ticket", head.at("ticket")},
                    {"experiment", head.at("experiment")}}});
    const auto until = Clock::now() + kCancellingTime;
    const EventLoop::Watch timer = loop_.every(Millis(10), [&] {
      if (uplink_->backlog() == 0 || Clock::now() > until) loop_.stop();
    });
    loop_.run();
  }
  uplink_.reset();
}

}  // namespace ripstop::federated
