#include "federated/message.h"

#include <fmt/format.h>

#include "base/text.h"
#include "ripstop/errors.h"

namespace ripstop::federated {

std::string_view name_of(Role role) {
  return role == Role::kNode ? "node" : "researcher";
}

Role role_named(std::string_view name) {
  for (const Role role : {Role::kNode, Role::kResearcher}) {
    if (name == name_of(role)) return role;
  }
  throw FormatError("a role is neither node nor researcher");
}

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= 64 && text[0] != '.' && text[0] != '-' &&
         lower_case(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") ==
             std::string::npos;
}

void check_name(std::string_view text) {
  if (is_name(text)) return;
  throw UsageError(fmt::format(
      "\"{}\" cannot be a name. Use up to 64 ASCII letters, digits, dots, hyphens and underscores, "
      "and begin with neither a dot nor a hyphen.",
      text));
}

const json::value& Message::at(std::string_view key) const {
  if (const json::value* value = head.if_contains(key)) return *value;
  throw FormatError(fmt::format("a message lacks its \"{}\"", key));
}

}  // namespace ripstop::federated
