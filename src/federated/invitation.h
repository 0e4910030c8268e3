#pragma once

#include <string>
#include <string_view>

#include "federated/message.h"

namespace ripstop::federated {

/// Admits one key to one hub, once. Whoever has it can take that place.
struct Invitation {
  std::string address;      ///< HOST:PORT
  std::string fingerprint;  ///< Of the hub's certificate.
  std::string secret;
  std::string name;
  Role role = Role::kNode;

  /// One word, for sending by any trusted channel.
  [[nodiscard]] std::string text() const;
  /// Takes no offence at line breaks and quotes from an e-mail. Throws UsageError.
  static Invitation parse(std::string_view text);
};

}  // namespace ripstop::federated
