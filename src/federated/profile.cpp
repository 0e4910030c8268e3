#include "federated/profile.h"

#include <optional>

#include <fmt/format.h>

#include "federated/registry.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

std::filesystem::path folder_of(const std::filesystem::path& home, Role role,
                                const std::string& name) {
  check_name(name);
  return private_folder(home / fmt::format("{}s", name_of(role)) / name);
}

WebSocket::Destination remote_hub(std::string_view endpoint, std::string_view fingerprint) {
  const Address address = split_endpoint(std::string(endpoint), "the hub's address");
  return {address, std::string(fingerprint), std::string(kProtocolPath), "", proxy_for(address.ip)};
}

}  // namespace

Profile::Profile(const std::filesystem::path& home, Role role, const std::string& name)
    : home_(std::filesystem::absolute(home)),
      role_(role),
      name_(name),
      folder_(folder_of(home, role, name)),
      identity_(identity_in(folder_)),
      membership_(folder_ / "membership.json", "membership") {}

Profile::Way Profile::way() const {
  if (membership_.exists()) {
    const json::object membership = membership_.read();
    return {remote_hub(text_at(membership, "address"), text_at(membership, "hub"))};
  }
  const Registry registry(home_);
  std::optional<Address> address = registry.address();
  if (!address || !registry.hub_pid()) return {.to_own_hub = true, .runs = false};
  if (address->is_wildcard()) address->ip = address->ip == "::" ? "::1" : "127.0.0.1";
  registry.adopt(role_, name_, identity_.fingerprint());
  return {{*address, identity_in(registry.folder()).fingerprint(), std::string(kProtocolPath)},
          true};
}

void Profile::join(const Invitation& invitation) const {
  if (invitation.role != role_) {
    throw UsageError(fmt::format("this invitation is for a {0}. Use `ripstop {0} join`.",
                                 name_of(invitation.role)));
  }
  WebSocket::Destination hub = remote_hub(invitation.address, invitation.fingerprint);
  hub.secret = invitation.secret;
  EventLoop loop;
  std::optional<WebSocket::Closure> failure;
  const WebSocket socket(loop, identity_, hub,
                         {.opened = [&] { loop.stop(); },
                          .received = [](std::string_view, bool) {},
                          .closed =
                              [&](const WebSocket::Closure& closure) {
                                failure = closure;
                                loop.stop();
                              }});
  loop.run();
  if (failure && failure->refused) throw UsageError(failure->reason);
  if (failure) {
    throw Error(
        fmt::format("cannot reach the hub at {}: {}.", invitation.address, failure->reason));
  }
  membership_.write({{"address", invitation.address},
                     {"hub", invitation.fingerprint},
                     {"name", invitation.name}});
}

}  // namespace ripstop::federated
