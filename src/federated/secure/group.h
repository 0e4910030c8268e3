// What both sides of secure aggregation know. It is the protocol of Bonawitz et al., "Practical
// Secure Aggregation for Privacy-Preserving Machine Learning" (CCS 2017), figure 4, with the parts
// against an active server. docs/formats.md lists the messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "base/json.h"
#include "federated/secure/primitives.h"

namespace ripstop::federated {

using Names = std::set<std::string>;

inline constexpr std::uint64_t kMostSecureNodes = 1024;

/// The words for a node that finds a group too small.
std::string group_refusal(std::uint64_t min_group, std::uint64_t nodes);

/// The paper's rounds 0 to 4. In each, the hub asks and the nodes answer.
enum class Phase : std::uint8_t { kKeys, kShares, kMasked, kConfirm, kReveal };
std::string_view name_of(Phase phase);

/// A node's round keys, signed with its enrolled identity.
struct KeyMessage {
  std::string certificate;
  std::string sealing_key;  ///< For the shares that others send it.
  std::string masking_key;
  std::string task;  ///< A digest of the plan, the settings and the model.
  std::uint64_t min_group = 0;
  std::string signature;

  /// What the signature is of.
  [[nodiscard]] std::string statement(std::string_view attempt, std::string_view node) const;
  [[nodiscard]] std::string fingerprint() const;
  [[nodiscard]] json::object described() const;
  /// Throws FormatError, also unless it was signed for this attempt and this node.
  static KeyMessage from(const json::value& description, std::string_view attempt,
                         std::string_view node);
};

/// The nodes that have sent their keys for one attempt at a sum.
class Group {
 public:
  using Members = std::map<std::string, KeyMessage>;

  /// Throws FormatError if a key or an identity appears twice.
  Group(std::string_view attempt, Members members);

  [[nodiscard]] const Members& members() const { return members_; }
  /// Which of a secret's shares is that node's.
  [[nodiscard]] std::size_t place_of(const std::string& node) const;
  /// The shares that give a secret, and so the fewest nodes that each phase needs: more than two
  /// thirds, and every member's minimum. The hub has no say in it.
  [[nodiscard]] std::size_t threshold() const { return threshold_; }

  // All of these depend on the whole group. So nodes that were shown different groups can neither
  // read each other's shares nor accept each other's signatures.
  /// `own` is the private sealing key of either.
  [[nodiscard]] Secret sealing_key(const Secret& own, const std::string& peer,
                                   const std::string& sender) const;
  /// What `node`, with this private masking key, applies for `peer`. Theirs cancel.
  [[nodiscard]] Mask pair_mask(const Secret& own, const std::string& node,
                               const std::string& peer) const;
  /// What nodes sign to agree on whose updates are in the sum.
  [[nodiscard]] std::string confirmation(const Names& counted) const;

 private:
  Members members_;
  std::size_t threshold_;
  std::string digest_;
};

}  // namespace ripstop::federated
