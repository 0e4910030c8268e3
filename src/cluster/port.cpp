#include "cluster/port.h"

#include <fmt/format.h>

#include "net/wire.h"

namespace ripstop {
namespace {

constexpr std::size_t kMostCallers = 512;
constexpr std::size_t kMostRefusals = 32;
constexpr Millis kTimeToSpeak{10'000};

}  // namespace

Port::Port(EventLoop& loop, const Credentials& credentials, const Address& address, Hooks hooks)
    : loop_(loop),
      credentials_(credentials),
      hooks_(std::move(hooks)),
      socket_(listen_on(address)),
      watch_(loop.when_readable(socket_.get(), [this] { accept(); })) {}

void Port::tick() {
  callers_.remove_if([](const auto& peer) { return peer.value().silence() > kTimeToSpeak; });
}

void Port::accept() {
  // One at a time, so that a flood of callers leaves the loop to the job.
  Fd socket = accept_from(socket_);
  if (!socket) return;
  if (callers_.size() == kMostCallers) callers_.pop_front();
  const auto caller = callers_.emplace(callers_.end());
  caller->emplace(
      loop_, credentials_, std::move(socket),
      Peer::Hooks{.receive = [this, caller](const std::string& message,
                                            const Attachments& /*none*/) { hear(caller, message); },
                  .lost = [this, caller](const Peer::Loss& loss) { lose(caller, loss); }});
}

void Port::hear(Caller caller, const std::string& message) {
  const auto opening = wire::decode<Opening>(message);
  if (const auto* hello = std::get_if<Hello>(&opening)) {
    Peer peer = std::move(caller->value());
    callers_.erase(caller);
    hooks_.hello(*hello, std::move(peer));
  } else {
    caller->value().send(wire::encode(hooks_.standing()));
  }
}

void Port::lose(Caller caller, const Peer::Loss& loss) {
  const std::string message = fmt::format("{} has refused {}, which {}.", credentials_.name(),
                                          caller->value().label(), loss.reason);
  callers_.erase(caller);
  if (loss.kind != Peer::Loss::Kind::kStranger || refusals_.size() == kMostRefusals) return;
  if (refusals_.insert(message).second) hooks_.refused(message);
}

}  // namespace ripstop
