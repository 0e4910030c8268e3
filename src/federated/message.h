// What hub, nodes and researchers say to each other. docs/formats.md lists the messages.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/json.h"
#include "federated/spool.h"

namespace ripstop::federated {

using Millis = std::chrono::milliseconds;

/// Its number rises whenever a message changes so that an older release would misread it.
inline constexpr std::string_view kProtocolPath = "/ripstop/federated/1";

enum class Role : std::uint8_t { kNode, kResearcher };
std::string_view name_of(Role role);
/// Throws FormatError.
Role role_named(std::string_view name);

struct Member {
  std::string name;
  Role role = Role::kNode;
  bool local = false;  ///< It is the hub's own user, on its machine.
  std::string fingerprint;
};

/// Whether a member or an experiment may be called so. Such names are safe in paths and logs.
bool is_name(std::string_view text);
/// Throws UsageError.
void check_name(std::string_view text);

/// Of what a node says about its task.
inline constexpr std::size_t kMostReplyBytes = std::size_t{16} << 10;

/// Whether it is so short and so shallow that it can be passed on within other objects.
bool is_modest(const json::object& object, std::size_t most_bytes);

struct Message {
  json::object head;
  Files files;
  /// Why the files that were sent with it are missing, if they are.
  std::string trouble;

  // These throw FormatError.
  [[nodiscard]] const json::value& at(std::string_view key) const;
  [[nodiscard]] std::string text(std::string_view key) const { return string_of(at(key)); }
  [[nodiscard]] std::string type() const { return text("type"); }
};

/// What a plan's process needs of a `task`, with the place for its update.
json::object order_for(const Message& task, const std::filesystem::path& update);

}  // namespace ripstop::federated
