#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "federated/node/policy.h"
#include "federated/privacy/ledger.h"
#include "federated/records.h"

namespace ripstop::federated {

/// What a node's owner decides, and the record of what came of it: data sets, plans, the policy,
/// spent privacy and the audit log. A running node and its owner's commands use it at the same
/// time. Methods throw UsageError or StorageError.
class Site {
 public:
  static constexpr std::size_t kMostPlanBytes = std::size_t{1} << 20;
  static constexpr std::size_t kMostPendingPlans = 200;

  explicit Site(const std::filesystem::path& folder);

  /// `entry` has `name`, `kind`, `tags`, `description`, `shape`, `path` and `options`. Returns it
  /// with its `id`.
  json::object add_data(json::object entry) const;
  /// By name or id. The files stay.
  void remove_data(const std::string& name) const;
  [[nodiscard]] json::array data() const;
  /// What may leave the node of each data set that has all of `tags`.
  [[nodiscard]] json::array search(const json::array& tags) const;

  /// Keeps a plan for the owner to see, unless it is known. Returns its entry, which has `hash`,
  /// `state` (pending, approved or rejected), `viewed`, `sender`, `description` and `time`.
  json::object submit_plan(std::string_view source, const std::string& sender,
                           const std::string& description) const;
  [[nodiscard]] json::array plans() const;
  /// Of the plan with exactly these bytes, or "unknown".
  [[nodiscard]] std::string state_of(std::string_view source) const;
  // These take the beginning of a hash.
  /// Returns its source, which is checked against the hash.
  [[nodiscard]] std::string view_plan(const std::string& hash) const;
  /// Only a plan that has been viewed can be approved.
  void decide(const std::string& hash, bool approved) const;

  [[nodiscard]] Policy policy() const;
  /// Sets the rules that `changes` has.
  void change_policy(const json::object& changes) const;
  [[nodiscard]] PrivacyLedger ledger() const { return PrivacyLedger(folder_); }
  /// Of an entry of `data`: where its files really lie, so that adding them again resets nothing.
  [[nodiscard]] static std::string account_of(const json::value& entry);
  /// Each data set's `name`, its `epsilon` at the policy's delta, and whether it is `exposed`.
  [[nodiscard]] json::array spending() const;

  /// Returns when the line is on disk.
  void audit(std::string_view event, const json::object& fields) const;

 private:
  [[nodiscard]] std::filesystem::path plan_path(std::string_view hash) const;

  std::filesystem::path folder_;
  Record data_;
  Record plans_;
  Record policy_;
};

}  // namespace ripstop::federated
