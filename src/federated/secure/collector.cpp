#include "federated/secure/collector.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "federated/aggregation.h"
#include "federated/secure/masking.h"
#include "federated/update_check.h"
#include "net/identity.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::size_t kSealedBytes = (2 * Share::kBytes) + 16;

/// The opposite of all that has not cancelled: each counted node's own mask, and its masks for the
/// peers that have dropped out.
Masks remaining_masks(const Opening& opening) {
  const Recovery recover(opening.holders);
  Masks masks;
  for (const auto& [node, shares] : opening.shares) {
    try {
      const Secret secret = recover(shares);
      if (opening.uploads.contains(node)) {
        masks.push_back({secret, true});
        continue;
      }
      if (public_key_of(secret) != opening.group.members().at(node).masking_key) {
        throw FormatError("they give another key");
      }
      for (const auto& [peer, upload] : opening.uploads) {
        masks.push_back(opening.group.pair_mask(secret, node, peer));
      }
    } catch (const FormatError& error) {
      throw FormatError(
          fmt::format("a share of the secret of {} is wrong: {}", node, error.what()));
    }
  }
  return masks;
}

}  // namespace

Files aggregate_masked(const Aggregation& aggregation, const Opening& opening, const Spool& spool,
                       const std::stop_token& stop) {
  std::vector<Blob> uploads;
  for (const auto& [node, upload] : opening.uploads) uploads.push_back(upload);
  const Blob& model = aggregation.parts.at(kModelPart);
  const Blob mean = unmask(uploads, remaining_masks(opening), model, spool, stop);
  if (const auto fault = fault_in(mean, model)) throw Error("the sum " + *fault);
  if (!aggregation.method.step) return {{kModelPart, mean}};
  return aggregate({aggregation.method, aggregation.parts, {{"", mean}}}, spool, stop);
}

Collector::Collector(std::string attempt, Names nodes, std::uint64_t least)
    : attempt_(std::move(attempt)), least_(least), awaited_(std::move(nodes)) {}

std::size_t Collector::needed() const {
  const std::size_t threshold = group_ ? group_->threshold() : 2;
  return phase_ > Phase::kMasked ? threshold : std::max<std::size_t>(threshold, least_);
}

bool Collector::can_spare(const std::string& node) const {
  if (revealed_.contains(node)) return true;
  return awaited_.size() + answered_.size() - awaited_.count(node) - answered_.count(node) >=
         needed();
}

std::optional<std::string> Collector::shortfall() const {
  const std::size_t left = awaited_.size() + answered_.size();
  if (left >= needed()) return std::nullopt;
  return fmt::format("too few nodes are left for secure aggregation: it needs {}, and has {}",
                     needed(), left);
}

Names Collector::counted() const {
  Names names;
  for (const auto& [node, upload] : uploads_) names.insert(node);
  return names;
}

json::object Collector::request_for(const std::string& node) const {
  json::object content;
  switch (phase_) {
    case Phase::kKeys:
      content["node"] = node;
      break;
    case Phase::kShares:
      for (const auto& [peer, keys] : group_->members()) content[peer] = keys.described();
      break;
    case Phase::kMasked:
      for (const auto& [sender, sealed] : sealed_) {
        if (sender != node) content[sender] = sealed.at(node);
      }
      break;
    case Phase::kConfirm: {
      const Names names = counted();
      content["counted"] = json::array(names.begin(), names.end());
      break;
    }
    case Phase::kReveal:
      content = signatures_;
      break;
  }
  return {{"attempt", attempt_}, {"phase", name_of(phase_)}, {"content", std::move(content)}};
}

bool Collector::expects(const std::string& node, const Message& answer) const {
  return awaited_.contains(node) && answer.text("attempt") == attempt_ &&
         answer.text("phase") == name_of(phase_);
}

void Collector::take(const std::string& node, const std::string& fingerprint,
                     const Message& answer) {
  const json::value& content = answer.at("content");
  switch (phase_) {
    case Phase::kKeys:
      keys_[node] = KeyMessage::from(content, attempt_, node);
      if (keys_[node].fingerprint() != fingerprint) {
        throw FormatError("its key message is forged: it is not signed with its enrolled key");
      }
      break;
    case Phase::kShares:
      sealed_[node] = sealed_in(node, content);
      break;
    case Phase::kMasked:
      uploads_[node] = answer.files.at("update");
      break;
    case Phase::kConfirm: {
      const std::string signature = from_base64(string_of(member(content, "signature")));
      if (!is_signed(group_->members().at(node).certificate, group_->confirmation(counted()),
                     signature)) {
        throw FormatError("it has not signed the list of the counted nodes");
      }
      signatures_[node] = to_base64(signature);
      break;
    }
    case Phase::kReveal:
      revealed_[node] = shares_in(content);
      break;
  }
  answered_.insert(awaited_.extract(node));
}

json::object Collector::sealed_in(const std::string& node, const json::value& content) const {
  json::object sealed;
  for (const auto& [peer, keys] : group_->members()) {
    if (peer == node) continue;
    const std::string bytes = from_base64(string_of(member(content, peer)));
    if (bytes.size() != kSealedBytes) throw FormatError("a share has the wrong length");
    sealed[peer] = to_base64(bytes);
  }
  return sealed;
}

std::map<std::string, Share> Collector::shares_in(const json::value& content) const {
  std::map<std::string, Share> shares;
  for (const auto& [owner, sealed] : sealed_) {
    const json::value& of_kind = member(content, counts(owner) ? "seeds" : "keys");
    shares[owner] = Share::from(from_base64(string_of(member(of_kind, owner))));
  }
  return shares;
}

void Collector::drop(const std::string& node, bool withdrawn) {
  awaited_.erase(node);
  if (counts(node) && (!withdrawn || phase_ > Phase::kMasked)) return;
  answered_.erase(node);
  uploads_.erase(node);
}

std::optional<std::pair<std::string, std::string>> Collector::unsatisfied() const {
  const std::size_t left = awaited_.size() + answered_.size();
  for (const auto& [node, keys] : keys_) {
    if (answered_.contains(node) && keys.min_group > left) {
      return std::pair(node, group_refusal(keys.min_group, left));
    }
  }
  return std::nullopt;
}

std::optional<Opening> Collector::proceed() {
  if (phase_ == Phase::kReveal) return opening();
  if (phase_ == Phase::kKeys) {
    std::erase_if(keys_, [&](const auto& item) { return !answered_.contains(item.first); });
    group_.emplace(attempt_, std::exchange(keys_, {}));
  }
  phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1);
  awaited_ = std::exchange(answered_, {});
  return std::nullopt;
}

Opening Collector::opening() const {
  Opening opening{*group_, uploads_};
  for (const auto& [holder, shares] : revealed_) {
    if (opening.holders.size() == group_->threshold()) break;
    opening.holders.push_back(group_->place_of(holder));
    for (const auto& [owner, share] : shares) opening.shares[owner].push_back(share);
  }
  return opening;
}

}  // namespace ripstop::federated
