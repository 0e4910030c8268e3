#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "federated/privacy/accountant.h"
#include "federated/records.h"

namespace ripstop::federated {

/// The privacy that a node has spent, by data set. Methods throw StorageError.
class PrivacyLedger {
 public:
  struct Account {
    Divergences spent;
    bool exposed = false;  ///< It has also been used without differential privacy.
  };

  explicit PrivacyLedger(const std::filesystem::path& folder);

  [[nodiscard]] Account account(const std::string& data) const;
  /// Returns when the account is on disk, unless `edit` throws.
  void change(const std::string& data, const std::function<void(Account&)>& edit) const;

 private:
  Record record_;
};

}  // namespace ripstop::federated
