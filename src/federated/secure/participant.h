// A node's side of secure aggregation. It trusts the hub with nothing.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stop_token>
#include <string>

#include "federated/message.h"
#include "federated/secure/group.h"
#include "federated/secure/masking.h"
#include "federated/secure/shamir.h"
#include "net/identity.h"

namespace ripstop::federated {

/// Answers the hub's requests about one update.
///
/// Each attempt has new keys, which are never stored, and passes through each phase once. So no
/// mask covers two uploads, and no peer has both its secrets revealed. A request that is repeated
/// gets the same answer, and any fault ends the attempt. Once it has revealed shares, it joins
/// no sum of other nodes, from which the hub could subtract the first.
class Participant {
 public:
  struct Conditions {
    std::string task;  ///< A digest, which the peers must have too.
    std::uint64_t min_group = 0;
    Names peers;  ///< The fingerprints that the group may have besides its own. If empty, any.
  };

  Participant(Identity identity, Conditions conditions, Summand summand);

  /// The answer has `content`; or `error`, and `breach` if the request broke the protocol.
  /// Throws Error if the update cannot be read or masked.
  Message answer(const Message& request, const Spool& spool, const std::stop_token& stop = {});

 private:
  struct Held {
    Share of_key;
    Share of_seed;
  };
  struct Attempt {
    std::string id;
    std::size_t answered = 0;  // Phases.
    bool ended = false;
    Secret sealing_key = Secret::draw();
    Secret masking_key = Secret::draw();
    Secret seed = Secret::draw();
    std::string name;
    KeyMessage keys;
    std::optional<Group> group;
    std::map<std::string, Held> held;  // By the node whose secrets they are of.
    Names counted;
    Names counted_keys;  // Their fingerprints.
  };

  json::object send_keys(Attempt& attempt, const json::value& request) const;
  json::object send_shares(Attempt& attempt, const json::value& members) const;
  static Masks take_shares(Attempt& attempt, const json::value& sealed);
  json::object confirm(Attempt& attempt, const json::value& counted) const;
  json::object reveal(const Attempt& attempt, const json::value& signatures);

  Identity identity_;
  Conditions conditions_;
  Summand summand_;
  std::optional<Attempt> attempt_;
  std::optional<Names> revealed_for_;  // Fingerprints.
  json::object last_request_;
  Message last_answer_;
};

}  // namespace ripstop::federated
