#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>

#include "federated/invitation.h"
#include "federated/message.h"
#include "federated/records.h"
#include "net/address.h"

namespace ripstop::federated {

/// A hub's folder: its key, its address, and whom it admits. The hub and the commands around it use
/// it at the same time. Methods throw UsageError or StorageError.
class Registry {
 public:
  /// That of the hub under RIPSTOP_HOME.
  explicit Registry(const std::filesystem::path& home);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// The running hub's process. The hub itself must not ask.
  [[nodiscard]] std::optional<int> hub_pid() const;
  /// Where the hub listens, or last did.
  [[nodiscard]] std::optional<Address> address() const;
  void set_address(const Address& address) const;

  /// It takes the place of an unused one for that name. Without `address`, it has the hub's.
  [[nodiscard]] Invitation invite(Role role, const std::string& name,
                                  const std::optional<std::string>& address,
                                  std::chrono::duration<double> validity) const;
  /// Admits a key of the hub's own user without an invitation, unless it is known already.
  void adopt(Role role, const std::string& name, const std::string& fingerprint) const;
  /// A member or an invitation. A running hub hangs up on that member.
  void revoke(const std::string& name) const;

  /// Who has this key, after using the invitation `secret` if there is one. The error's text is
  /// for the caller.
  [[nodiscard]] Member admit(const std::string& fingerprint, const std::string& secret) const;

  /// Each has `name`, `role`, `state` and `key`.
  [[nodiscard]] json::array list() const;

 private:
  std::filesystem::path folder_;
  Record members_;
  Record address_;
};

}  // namespace ripstop::federated
