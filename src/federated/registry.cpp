#include "federated/registry.h"

#include <algorithm>
#include <csignal>

#include <fmt/format.h>

#include "base/hash.h"
#include "cluster/folder_lock.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

// Members are listed by their key's fingerprint, and invitations by their secret's hash. Neither is
// ever forgotten, so that a refusal can say why.

/// The entry for `name` in that state, or null.
json::object* entry_of(json::object& entries, const std::string& name, std::string_view state) {
  for (auto& item : entries) {
    const json::object& entry = object_of(item.value());
    if (text_at(entry, "name") == name && text_at(entry, "state") == state) {
      return &item.value().get_object();
    }
  }
  return nullptr;
}

bool revoke_in(json::object& entries, const std::string& name, std::string_view state) {
  json::object* entry = entry_of(entries, name, state);
  if (entry != nullptr) (*entry)["state"] = "revoked";
  return entry != nullptr;
}

void check_free(json::object& content, const std::string& name) {
  if (entry_of(section(content, "members"), name, "member") == nullptr) return;
  throw UsageError(fmt::format(
      "the hub already has a member called {0}. Choose another name, or have its owner run "
      "`ripstop hub revoke {0}`.",
      name));
}

json::object member_entry(std::string_view name, std::string_view role, bool local) {
  return {
      {"name", name}, {"role", role}, {"state", "member"}, {"local", local}, {"since", time_now()}};
}

void redeem(json::object& content, const std::string& fingerprint, const std::string& secret) {
  const std::string hash = sha256(bytes_of(secret));
  if (!section(content, "invitations").contains(hash)) {
    throw UsageError("the hub has not issued this invitation. Ask its owner for a new one.");
  }
  const json::object invitation = section(section(content, "invitations"), hash);
  // The answer to its first try may have been lost.
  if (text_at(invitation, "key") == fingerprint) return;
  const std::string_view state = text_at(invitation, "state");
  if (state != "invited" || !(time_now() < number_at(invitation, "expires"))) {
    throw UsageError(
        fmt::format("this invitation {}. Ask the hub's owner for a new one.",
                    state == "used" ? "has been used already"
                                    : (state == "revoked" ? "has been withdrawn" : "has expired")));
  }
  const std::string name(text_at(invitation, "name"));
  check_free(content, name);
  section(content, "members")[fingerprint] = member_entry(name, text_at(invitation, "role"), false);
  json::object& used = section(section(content, "invitations"), hash);
  used["state"] = "used";
  used["key"] = fingerprint;
}

}  // namespace

Registry::Registry(const std::filesystem::path& home)
    : folder_(private_folder(home / "hub")),
      members_(folder_ / "members.json", "hub-members"),
      address_(folder_ / "address.json", "hub-address") {}

std::optional<int> Registry::hub_pid() const {
  return lock_holder_of(folder_);
}

std::optional<Address> Registry::address() const {
  if (!address_.exists()) return std::nullopt;
  return split_endpoint(std::string(text_at(address_.read(), "address")), "the hub's address");
}

void Registry::set_address(const Address& address) const {
  address_.write({{"address", address.text()}});
}

Invitation Registry::invite(Role role, const std::string& name,
                            const std::optional<std::string>& address,
                            std::chrono::duration<double> validity) const {
  check_name(name);
  std::optional<Address> place = address ? split_endpoint(*address, "--address") : this->address();
  if (!place) {
    throw UsageError(
        "the hub has never run, so it has no address. Start it, or give --address HOST:PORT.");
  }
  if (place->is_wildcard() || place->ip.empty()) place->ip = machine_name();
  Invitation invitation{place->text(), identity_in(folder_).fingerprint(), random_secret(), name,
                        role};
  members_.change([&](json::object& content) {
    check_free(content, name);
    json::object& invitations = section(content, "invitations");
    revoke_in(invitations, name, "invited");
    invitations[sha256(bytes_of(invitation.secret))] =
        json::object{{"name", name},
                     {"role", name_of(role)},
                     {"state", "invited"},
                     {"expires", time_now() + validity.count()}};
  });
  return invitation;
}

void Registry::adopt(Role role, const std::string& name, const std::string& fingerprint) const {
  members_.change([&](json::object& content) {
    json::object& members = section(content, "members");
    if (members.contains(fingerprint)) return;
    // The user has removed that member's folder, and begun again.
    if (json::object* old = entry_of(members, name, "member");
        old != nullptr && (*old)["local"] == true && text_at(*old, "role") == name_of(role)) {
      (*old)["state"] = "revoked";
    }
    check_free(content, name);
    members[fingerprint] = member_entry(name, name_of(role), true);
  });
}

void Registry::revoke(const std::string& name) const {
  members_.change([&](json::object& content) {
    const bool was_member = revoke_in(section(content, "members"), name, "member");
    if (!revoke_in(section(content, "invitations"), name, "invited") && !was_member) {
      throw UsageError(fmt::format(
          "the hub has no member or invitation called {}. See `ripstop hub members`.", name));
    }
  });
  // A process of another PID namespace shows as 0.
  if (const std::optional<int> pid = hub_pid(); pid && (*pid <= 0 || ::kill(*pid, SIGUSR1) < 0)) {
    throw Error(fmt::format(
        "{} is revoked, but the hub cannot be told. Restart it to end that member's connection.",
        name));
  }
}

Member Registry::admit(const std::string& fingerprint, const std::string& secret) const {
  if (!secret.empty()) {
    members_.change([&](json::object& content) { redeem(content, fingerprint, secret); });
  }
  json::object content = members_.read();
  const json::value* entry = section(content, "members").if_contains(fingerprint);
  if (entry == nullptr) {
    throw UsageError("the hub does not know this key. Ask its owner for an invitation.");
  }
  const std::string name = string_of(member(*entry, "name"));
  if (member(*entry, "state") != "member") {
    throw UsageError(fmt::format(
        "the key of {} has been revoked. Ask the hub's owner for an invitation.", name));
  }
  return {name, role_named(string_of(member(*entry, "role"))), bool_of(member(*entry, "local")),
          fingerprint};
}

json::array Registry::list() const {
  json::object content = members_.read();
  json::array all;
  const auto add = [&](const json::object& entry, std::string_view state, std::string_view key) {
    all.emplace_back(json::object{{"name", text_at(entry, "name")},
                                  {"role", text_at(entry, "role")},
                                  {"state", state},
                                  {"key", key}});
  };
  for (const auto& item : section(content, "members")) {
    add(object_of(item.value()), text_at(object_of(item.value()), "state"), item.key());
  }
  for (const auto& item : section(content, "invitations")) {
    const json::object& entry = object_of(item.value());
    if (text_at(entry, "state") != "invited") continue;
    add(entry, time_now() < number_at(entry, "expires") ? "invited" : "expired", "");
  }
  return all;
}

}  // namespace ripstop::federated
