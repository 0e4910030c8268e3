#include "federated/secure/group.h"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/fd.h"
#include "base/hash.h"
#include "federated/message.h"
#include "net/identity.h"
#include "ripstop/errors.h"

namespace ripstop::federated {

std::string group_refusal(std::uint64_t min_group, std::uint64_t nodes) {
  return fmt::format("its owner requires a secure sum of at least {} nodes, and this one has {}",
                     min_group, nodes);
}

std::string_view name_of(Phase phase) {
  constexpr std::array kNames{"keys", "shares", "masked", "confirm", "reveal"};
  return kNames.at(static_cast<std::size_t>(phase));
}

std::string KeyMessage::statement(std::string_view attempt, std::string_view node) const {
  return to_text(json::array{"ripstop secure aggregation 1: keys", attempt, node, fingerprint(),
                             to_base64(sealing_key), to_base64(masking_key), task, min_group});
}

std::string KeyMessage::fingerprint() const {
  return sha256(bytes_of(certificate));
}

json::object KeyMessage::described() const {
  return {{"certificate", to_base64(certificate)},
          {"sealing_key", to_base64(sealing_key)},
          {"masking_key", to_base64(masking_key)},
          {"task", task},
          {"min_group", min_group},
          {"signature", to_base64(signature)}};
}

KeyMessage KeyMessage::from(const json::value& description, std::string_view attempt,
                            std::string_view node) {
  constexpr std::size_t kMostBytes = 2048;
  if (!is_name(node) || !is_modest(object_of(description), kMostBytes)) {
    throw FormatError("a key message is malformed");
  }
  const auto bytes = [&](std::string_view key) {
    return from_base64(string_of(member(description, key)));
  };
  KeyMessage keys{bytes("certificate"),
                  bytes("sealing_key"),
                  bytes("masking_key"),
                  string_of(member(description, "task")),
                  count_of(member(description, "min_group")),
                  bytes("signature")};
  if (!is_signed(keys.certificate, keys.statement(attempt, node), keys.signature)) {
    throw FormatError(fmt::format(
        "the key message of {} is forged or replayed: it is not signed for this round", node));
  }
  return keys;
}

Group::Group(std::string_view attempt, Members members)
    : members_(std::move(members)), threshold_((2 * members_.size() / 3) + 1) {
  std::set<std::string_view> keys;
  std::string statements;
  for (const auto& [node, own] : members_) {
    keys.insert({own.certificate, own.sealing_key, own.masking_key});
    statements += own.statement(attempt, node);
    threshold_ = std::max<std::size_t>(threshold_, own.min_group);
  }
  if (keys.size() != 3 * members_.size()) throw FormatError("a key appears twice in the group");
  digest_ = sha256(bytes_of(statements));
}

std::size_t Group::place_of(const std::string& node) const {
  return std::distance(members_.begin(), members_.find(node));
}

Secret Group::sealing_key(const Secret& own, const std::string& peer,
                          const std::string& sender) const {
  return agree(own, members_.at(peer).sealing_key, fmt::format("{} from {}", digest_, sender));
}

Mask Group::pair_mask(const Secret& own, const std::string& node, const std::string& peer) const {
  return {agree(own, members_.at(peer).masking_key, digest_ + " mask"), node < peer};
}

std::string Group::confirmation(const Names& counted) const {
  return fmt::format("ripstop secure aggregation 1: {} counts {}", digest_,
                     fmt::join(counted, " "));
}

}  // namespace ripstop::federated
