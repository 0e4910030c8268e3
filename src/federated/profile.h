#pragma once

#include <filesystem>
#include <string>

#include "federated/invitation.h"
#include "federated/message.h"
#include "federated/records.h"
#include "net/websocket.h"

namespace ripstop::federated {

/// The folder of a node or a researcher under RIPSTOP_HOME: its key, and which hub is its own.
/// Until it joins one, that is the hub of the same RIPSTOP_HOME.
class Profile {
 public:
  /// Throws UsageError for a bad name.
  Profile(const std::filesystem::path& home, Role role, const std::string& name);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const Identity& identity() const { return identity_; }

  struct Way {
    WebSocket::Destination destination;
    bool to_own_hub = false;
    bool runs = true;  ///< False if the user's own hub does not.
  };
  /// As of now, since the user's own hub may move. Throws Error.
  [[nodiscard]] Way way() const;

  /// Enrols this key at the invitation's hub, which is then the profile's. Throws Error.
  void join(const Invitation& invitation) const;

 private:
  std::filesystem::path home_;
  Role role_;
  std::string name_;
  std::filesystem::path folder_;
  Identity identity_;
  Record membership_;
};

}  // namespace ripstop::federated
