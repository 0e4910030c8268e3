#include "federated/invitation.h"

#include <fmt/format.h>

#include "net/identity.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::string_view kInvitationPrefix = "ripstop1:";
constexpr std::size_t kMostInvitationBytes = 4096;

}  // namespace

std::string Invitation::text() const {
  const json::object fields{{"address", address},
                            {"hub", fingerprint},
                            {"secret", secret},
                            {"name", name},
                            {"role", name_of(role)}};
  return std::string(kInvitationPrefix) + to_base64(to_text(fields));
}

Invitation Invitation::parse(std::string_view text) {
  std::string word(text.substr(0, kMostInvitationBytes));
  std::erase_if(word, [](char c) {
    return c <= ' ' || c > '~' || std::string_view("\"'`<>").find(c) != std::string_view::npos;
  });
  if (word.starts_with("ripstop") && word.find(':') < 12 && !word.starts_with(kInvitationPrefix)) {
    throw UsageError("that invitation is from a newer release. Upgrade Ripstop.");
  }
  try {
    if (!word.starts_with(kInvitationPrefix)) throw FormatError("its beginning is missing");
    const json::value fields = parse_object(from_base64(word.substr(kInvitationPrefix.size())));
    const auto field = [&](std::string_view key) { return string_of(member(fields, key)); };
    if (!is_name(field("name")) || !is_name(field("secret"))) throw FormatError("it is altered");
    return {field("address"), field("hub"), field("secret"), field("name"),
            role_named(field("role"))};
  } catch (const FormatError& error) {
    throw UsageError(fmt::format(
        "that is no whole invitation: {}.\nCopy all that `ripstop hub invite` printed, from {} on.",
        error.what(), kInvitationPrefix));
  }
}

}  // namespace ripstop::federated
