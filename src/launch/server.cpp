#include "launch/server.h"

#include <utility>

#include "net/wire.h"

namespace ripstop::launch {
namespace {

constexpr Millis kTimeToSpeak{30'000};

}  // namespace

Server::Server(EventLoop& loop, const Credentials& credentials, const Address& address, Hooks hooks)
    : loop_(loop),
      credentials_(credentials),
      hooks_(std::move(hooks)),
      socket_(listen_on(address)),
      accepting_(loop.when_readable(socket_.get(), [this] { accept(); })),
      sweeping_(loop.every(kTimeToSpeak, [this] {
        std::erase_if(links_, [](const auto& item) {
          return !item.second.has_spoken && item.second.peer.silence() > kTimeToSpeak;
        });
      })) {}

void Server::accept() {
  Fd socket = accept_from(socket_);
  if (!socket) return;
  const LinkId link = ++last_link_;
  Peer::Hooks hooks{.receive = [this, link](const std::string& frame,
                                            const Attachments& /*none*/) { hear(link, frame); },
                    .lost =
                        [this, link](const Peer::Loss& /*loss*/) {
                          if (links_.extract(link).mapped().has_spoken) hooks_.lost(link);
                        }};
  links_.emplace(link, Link{Peer(loop_, credentials_, std::move(socket), std::move(hooks))});
}

void Server::hear(LinkId link, const std::string& frame) {
  const auto message = wire::decode<ToServer>(frame);
  if (Link& caller = links_.at(link); !std::exchange(caller.has_spoken, true)) {
    if (const Address own{caller.peer.local_ip()}; !own.is_loopback()) outward_ip_ = own.ip;
  }
  hooks_.receive(link, message);
}

void Server::send(LinkId link, ToClient message) {
  // Whoever calls over loopback is on this machine, and cannot know what others call it.
  if (auto* seated = std::get_if<Seated>(&message)) seated->outward_ip = outward_ip_;
  if (auto* start = std::get_if<Start>(&message);
      start != nullptr && Address{start->master_ip}.is_loopback() && !outward_ip_.empty()) {
    start->master_ip = outward_ip_;
  }
  if (const auto found = links_.find(link); found != links_.end()) {
    found->second.peer.send(wire::encode(message));
  }
}

}  // namespace ripstop::launch
