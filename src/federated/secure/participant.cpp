#include "federated/secure/participant.h"

#include <utility>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

void check_enough(std::size_t nodes, const Group& group) {
  if (nodes >= group.threshold()) return;
  throw FormatError(
      fmt::format("the hub goes on with {} nodes, where {} are needed", nodes, group.threshold()));
}

}  // namespace

Participant::Participant(Identity identity, Conditions conditions, Summand summand)
    : identity_(std::move(identity)),
      conditions_(std::move(conditions)),
      summand_(std::move(summand)) {}

Message Participant::answer(const Message& request, const Spool& spool,
                            const std::stop_token& stop) {
  if (request.head == last_request_) return last_answer_;
  Message answer{request.head};
  answer.head.erase("content");
  try {
    if (const std::string id = request.text("attempt"); !attempt_ || attempt_->id != id) {
      attempt_.emplace(Attempt{id});
    }
    Attempt& attempt = *attempt_;
    const auto phase = static_cast<Phase>(attempt.answered);
    if (std::exchange(attempt.ended, true) || request.text("phase") != name_of(phase)) {
      throw FormatError("the hub asks out of turn");
    }
    const json::value& asked = request.at("content");
    json::object content;
    switch (phase) {
      case Phase::kKeys:
        content = send_keys(attempt, asked);
        break;
      case Phase::kShares:
        content = send_shares(attempt, asked);
        break;
      case Phase::kMasked:
        answer.files["update"] = mask(summand_, take_shares(attempt, asked), spool, stop);
        break;
      case Phase::kConfirm:
        content = confirm(attempt, asked);
        break;
      case Phase::kReveal:
        content = reveal(attempt, asked);
        break;
    }
    answer.head["content"] = std::move(content);
    ++attempt.answered;
    attempt.ended = phase == Phase::kReveal;
  } catch (const FormatError& error) {
    answer.head["error"] = error.what();
    answer.head["breach"] = true;
  } catch (const UsageError& error) {
    answer.head["error"] = error.what();
  }
  last_request_ = request.head;
  return last_answer_ = answer;
}

json::object Participant::send_keys(Attempt& attempt, const json::value& request) const {
  attempt.name = string_of(member(request, "node"));
  attempt.keys = {identity_.certificate(), public_key_of(attempt.sealing_key),
                  public_key_of(attempt.masking_key), conditions_.task, conditions_.min_group};
  attempt.keys.signature = identity_.sign(attempt.keys.statement(attempt.id, attempt.name));
  return attempt.keys.described();
}

json::object Participant::send_shares(Attempt& attempt, const json::value& members) const {
  if (object_of(members).size() > summand_.nodes) {
    throw FormatError("the group has more nodes than the round");
  }
  Group::Members checked;
  for (const auto& item : object_of(members)) {
    const std::string node = item.key();
    const KeyMessage& keys = checked[node] = KeyMessage::from(item.value(), attempt.id, node);
    if (keys.task != conditions_.task) {
      throw FormatError(fmt::format("node {} was given another plan or model", node));
    }
    if (node != attempt.name && !conditions_.peers.empty() &&
        !conditions_.peers.contains(keys.fingerprint())) {
      throw UsageError(
          fmt::format("the key of {} is not among the peers that its owner has named", node));
    }
  }
  if (!checked.contains(attempt.name) ||
      checked.at(attempt.name).described() != attempt.keys.described()) {
    throw FormatError("the group lacks its own keys");
  }
  const std::size_t size = checked.size();
  const Group& group = attempt.group.emplace(attempt.id, std::move(checked));
  check_enough(size, group);

  const std::vector<Share> of_key = split(attempt.masking_key, size, group.threshold());
  const std::vector<Share> of_seed = split(attempt.seed, size, group.threshold());
  json::object sealed;
  for (const auto& [peer, keys] : group.members()) {
    const Held held{of_key[group.place_of(peer)], of_seed[group.place_of(peer)]};
    if (peer == attempt.name) {
      attempt.held[peer] = held;
    } else {
      sealed[peer] = to_base64(seal(group.sealing_key(attempt.sealing_key, peer, attempt.name),
                                    held.of_key.bytes() + held.of_seed.bytes()));
    }
  }
  return sealed;
}

/// The paper opens the shares only when it reveals them. Here a bad one stops the upload too.
Masks Participant::take_shares(Attempt& attempt, const json::value& sealed) {
  const Group& group = *attempt.group;
  Masks masks{{attempt.seed}};
  for (const auto& item : object_of(sealed)) {
    const std::string peer = item.key();
    if (peer == attempt.name || !group.members().contains(peer)) {
      throw FormatError("a share comes from outside the group");
    }
    try {
      const std::string both = unseal(group.sealing_key(attempt.sealing_key, peer, peer),
                                      from_base64(string_of(item.value())));
      const std::string_view first = std::string_view(both).substr(0, Share::kBytes);
      attempt.held[peer] = {Share::from(first), Share::from(both.substr(first.size()))};
    } catch (const FormatError& error) {
      throw FormatError(fmt::format("the share from {} is malformed: {}", peer, error.what()));
    }
    masks.push_back(group.pair_mask(attempt.masking_key, attempt.name, peer));
  }
  check_enough(attempt.held.size(), group);
  return masks;
}

json::object Participant::confirm(Attempt& attempt, const json::value& counted) const {
  for (const json::value& node : array_of(member(counted, "counted"))) {
    if (!attempt.held.contains(*attempt.counted.insert(string_of(node)).first)) {
      throw FormatError("the hub counts a node that has sent no shares");
    }
    attempt.counted_keys.insert(attempt.group->members().at(string_of(node)).fingerprint());
  }
  if (!attempt.counted.contains(attempt.name)) throw FormatError("the hub does not count it");
  check_enough(attempt.counted.size(), *attempt.group);
  if (revealed_for_ && *revealed_for_ != attempt.counted_keys) {
    throw FormatError("its update has already gone into a sum of other nodes");
  }
  return {{"signature", to_base64(identity_.sign(attempt.group->confirmation(attempt.counted)))}};
}

/// Each node signs one list, so only one list can have a threshold of signatures. No node reveals
/// the seed of a peer whose key another reveals.
json::object Participant::reveal(const Attempt& attempt, const json::value& signatures) {
  const Group& group = *attempt.group;
  const std::string confirmation = group.confirmation(attempt.counted);
  for (const auto& item : object_of(signatures)) {
    if (!attempt.counted.contains(item.key()) ||
        !is_signed(group.members().at(item.key()).certificate, confirmation,
                   from_base64(string_of(item.value())))) {
      throw FormatError("the nodes were not told the same about whose updates are counted");
    }
  }
  check_enough(object_of(signatures).size(), group);
  revealed_for_ = attempt.counted_keys;
  json::object seeds;
  json::object keys;
  for (const auto& [node, held] : attempt.held) {
    if (attempt.counted.contains(node)) {
      seeds[node] = to_base64(held.of_seed.bytes());
    } else {
      keys[node] = to_base64(held.of_key.bytes());
    }
  }
  return {{"seeds", std::move(seeds)}, {"keys", std::move(keys)}};
}

}  // namespace ripstop::federated
