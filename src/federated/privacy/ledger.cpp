#include "federated/privacy/ledger.h"

#include <algorithm>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

PrivacyLedger::Account account_in(const json::object& accounts, const std::string& data) {
  PrivacyLedger::Account account;
  const json::value* stored = accounts.if_contains(data);
  if (stored == nullptr) return account;
  try {
    account.exposed = bool_of(member(*stored, "exposed"));
    const json::array& spent = array_of(member(*stored, "divergences"));
    if (spent.size() != Divergences::kOrders) throw FormatError("it has other orders");
    std::ranges::transform(spent, account.spent.by_order.begin(), number_of);
    if (!std::ranges::all_of(account.spent.by_order, [](double each) { return each >= 0; })) {
      throw FormatError("a divergence is out of range");
    }
  } catch (const FormatError& error) {
    throw StorageError(fmt::format("privacy.json is damaged for {}: {}. Restore it from a backup.",
                                   data, error.what()));
  }
  return account;
}

}  // namespace

PrivacyLedger::PrivacyLedger(const std::filesystem::path& folder)
    : record_(folder / "privacy.json", "node-privacy") {}

PrivacyLedger::Account PrivacyLedger::account(const std::string& data) const {
  return account_in(record_.read(), data);
}

void PrivacyLedger::change(const std::string& data,
                           const std::function<void(Account&)>& edit) const {
  record_.change([&](json::object& accounts) {
    const Account before = account_in(accounts, data);
    Account account = before;
    edit(account);
    const auto& spent = account.spent.by_order;
    if (spent == before.spent.by_order && account.exposed == before.exposed) return;
    accounts[data] = json::object{{"exposed", account.exposed},
                                  {"divergences", json::array(spent.begin(), spent.end())}};
  });
}

}  // namespace ripstop::federated
