#include "federated/message.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/text.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr int kMostDepth = 8;

bool is_within(const json::value& value, int depth) {
  const auto inside = [&](const json::value& item) {
    return depth > 0 && is_within(item, depth - 1);
  };
  if (const json::array* array = value.if_array()) return std::ranges::all_of(*array, inside);
  const json::object* object = value.if_object();
  return object == nullptr ||
         std::ranges::all_of(*object, [&](const auto& item) { return inside(item.value()); });
}

}  // namespace

bool is_modest(const json::object& object, std::size_t most_bytes) {
  const json::value value(object);
  return is_within(value, kMostDepth) && to_text(value).size() <= most_bytes;
}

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

json::object order_for(const Message& task, const std::filesystem::path& update) {
  json::object files{{"update", update.string()}};
  for (const auto& [name, blob] : task.files) files.emplace(name, blob->path.string());
  return {{"work", task.at("work")},
          {"own", task.at("own")},
          {"trains", task.at("trains")},
          {"files", std::move(files)}};
}

}  // namespace ripstop::federated
