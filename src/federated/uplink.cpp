#include "federated/uplink.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/hash.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr Millis kFirstPause{50};
constexpr Millis kLongestPause{5000};
constexpr Millis kLongestPauseAtHome{250};

}  // namespace

Uplink::Uplink(EventLoop& loop, const Profile& profile, const Spool* spool, Link::Events events)
    : loop_(loop),
      profile_(profile),
      spool_(spool),
      events_(std::move(events)),
      pause_(kFirstPause),
      next_try_(loop.soon([this] { dial(); })) {}

void Uplink::send(Message message) {
  if (online_) link_->send(std::move(message));
}

void Uplink::dial() {
  next_try_.reset();
  Profile::Way way;
  try {
    way = profile_.way();
  } catch (const Error& error) {
    return lose({error.what(), true});
  }
  to_own_hub_ = way.to_own_hub;
  if (!way.runs) return lose({"no hub is running here. Start one with `ripstop hub start`."});

  Link::Events events = events_;
  events.opened = [this] {
    online_ = true;
    pause_ = kFirstPause;
    events_.opened();
  };
  events.closed = [this, hub = way.destination.address.text()](const WebSocket::Closure& closure) {
    if (closure.refused && !online_) return lose(closure);
    lose({fmt::format("{} the hub at {}: {}.", online_ ? "lost" : "cannot reach", hub,
                      closure.reason),
          closure.refused});
  };
  const auto open = [&](WebSocket::Events raw) {
    return std::make_unique<WebSocket>(loop_, profile_.identity(), way.destination, std::move(raw));
  };
  link_.emplace(loop_, spool_, open, std::move(events));
}

void Uplink::lose(const WebSocket::Closure& closure) {
  online_ = false;
  link_.reset();
  if (!closure.refused) {
    // Spread out, so that the members of a hub that has restarted do not all come at once.
    const Millis jitter(random_id() % (pause_.count() / 2));
    next_try_ = loop_.every(pause_ - jitter, [this] { dial(); });
    pause_ = std::min(2 * pause_, to_own_hub_ ? kLongestPauseAtHome : kLongestPause);
  }
  events_.closed(closure);
}

}  // namespace ripstop::federated
