#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <stop_token>
#include <string>

#include "federated/node/policy.h"
#include "federated/privacy/ledger.h"
#include "federated/secure/masking.h"

namespace ripstop::federated {

/// Decides what may leave a node of one task, outside the plan's process. Each method throws
/// UsageError, with words for the researcher, if the task breaks the owner's policy.
class Clearance {
 public:
  struct Cleared {
    json::object reply;
    Blob update;                     ///< To be sent as it is,
    std::optional<Summand> summand;  ///< or only under masks.
  };

  /// `task` is the head of the hub's message, and `data` the data set's account.
  Clearance(Policy policy, PrivacyLedger ledger, std::string data, const json::object& task);

  [[nodiscard]] const Policy& policy() const { return policy_; }
  /// One batch's loss may rest on fewer samples than the owner requires.
  [[nodiscard]] bool tells_progress() const { return tells_losses() && policy_.min_samples <= 1; }

  /// Before the work. `outline` has its `samples`, and for DP-SGD `sigma`, `batches` and `steps`.
  void admit(const json::object& outline) const;

  /// After it. The privacy that it costs is on disk when this returns. `update` is null after an
  /// evaluation.
  [[nodiscard]] Cleared clear(json::object reply, Blob update, const Blob& model,
                              const Spool& spool, const std::stop_token& stop = {}) const;

 private:
  struct Privacy {
    bool per_sample = true;  // DP-SGD. Otherwise the whole update is clipped.
    double sigma = 0;
    double clip = 0;
  };

  [[nodiscard]] bool demands_privacy() const { return policy_.require_dp || policy_.budget; }
  [[nodiscard]] bool tells_losses() const;
  void check_terms(bool trains, bool evaluates) const;
  void check_samples(const json::value& samples) const;
  void spend(Divergences& spent, const json::object& outline) const;
  void charge(const json::object& outline, json::object& reply) const;

  Policy policy_;
  PrivacyLedger ledger_;
  std::string data_;
  std::uint64_t secure_nodes_ = 0;  // 0 without secure aggregation.
  std::optional<Privacy> privacy_;
  std::set<std::string> parameters_;
  bool statistics_ = true;
};

}  // namespace ripstop::federated
