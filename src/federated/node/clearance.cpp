#include "federated/node/clearance.h"

#include <utility>

#include <fmt/format.h>

#include "federated/privacy/noise.h"
#include "federated/secure/group.h"
#include "federated/update_check.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

double positive_at(const json::value& object, std::string_view key) {
  const double value = number_of(member(object, key));
  if (!(value >= 1e-9 && value <= 1e9)) throw FormatError(fmt::format("{} is out of range", key));
  return value;
}

}  // namespace

Clearance::Clearance(Policy policy, PrivacyLedger ledger, std::string data,
                     const json::object& task)
    : policy_(std::move(policy)), ledger_(std::move(ledger)), data_(std::move(data)) {
  const json::value head(task);
  const json::value& work = member(head, "work");
  const json::value settings = parse_object(string_of(member(work, "settings")));
  const json::value& training = member(settings, "training");
  const bool trains = bool_of(member(head, "trains"));
  statistics_ = policy_.statistics && bool_of(member(training, "statistics"));
  if (const json::value* nodes = task.if_contains("secure_nodes")) secure_nodes_ = count_of(*nodes);
  if (secure_nodes_ > kMostSecureNodes) throw FormatError("it has too many nodes");
  if (const json::value& dp = member(training, "dp_args"); trains && !dp.is_null()) {
    privacy_ = {member(dp, "type") == "local", positive_at(dp, "sigma"), positive_at(dp, "clip")};
    for (const json::value& name : array_of(member(work, "parameters"))) {
      parameters_.insert(string_of(name));
    }
  }
  check_terms(trains, !trains || bool_of(member(training, "evaluate_before")) ||
                          bool_of(member(training, "evaluate_after")));
}

void Clearance::check_terms(bool trains, bool evaluates) const {
  if (trains && secure_nodes_ == 0 && (policy_.require_secagg || !statistics_)) {
    throw UsageError(policy_.require_secagg
                         ? "its owner requires secure aggregation. Give secagg=True"
                         : "it withholds its number of samples, which needs secagg=True");
  }
  if (secure_nodes_ != 0 && secure_nodes_ < policy_.min_group) {
    throw UsageError(group_refusal(policy_.min_group, secure_nodes_));
  }
  if (trains && demands_privacy() && !privacy_) {
    throw UsageError("its owner requires differential privacy. Give dp_args");
  }
  if (evaluates && !tells_losses()) {
    throw UsageError(statistics_ ? "its owner requires differential privacy, which an evaluation "
                                   "on its samples has not"
                                 : "it withholds its statistics, so it does not evaluate");
  }
}

bool Clearance::tells_losses() const {
  return statistics_ && !demands_privacy();
}

void Clearance::check_samples(const json::value& samples) const {
  if (count_of(samples) >= policy_.min_samples) return;
  throw UsageError(fmt::format("its owner requires that a result rest on at least {} samples",
                               policy_.min_samples));
}

void Clearance::spend(Divergences& spent, const json::object& outline) const {
  const double before = spent.epsilon(policy_.delta);
  if (privacy_->per_sample) {
    const json::value done(outline);
    spent.add({positive_at(done, "sigma"), 1 / positive_at(done, "batches"),
               count_of(member(done, "steps"))});
  } else {
    // One sample can turn a clipped update into its opposite, which is twice the clip away.
    spent.add({privacy_->sigma / 2});
  }
  if (const double after = spent.epsilon(policy_.delta); after > policy_.budget.value_or(after)) {
    throw UsageError(
        fmt::format("its privacy budget does not suffice: this round would raise epsilon from "
                    "{:.4g} to {:.4g}, "
                    "and its owner allows {:.4g} at delta {:g}",
                    before, after, *policy_.budget, policy_.delta));
  }
}

void Clearance::admit(const json::object& outline) const {
  check_samples(member(outline, "samples"));
  if (!privacy_) return;
  Divergences spent = ledger_.account(data_).spent;
  spend(spent, outline);
}

void Clearance::charge(const json::object& outline, json::object& reply) const {
  ledger_.change(data_, [&](PrivacyLedger::Account& account) {
    if (!privacy_) {
      account.exposed = true;
      return;
    }
    spend(account.spent, outline);
    reply["epsilon"] = account.spent.epsilon(policy_.delta);
    reply["delta"] = policy_.delta;
    if (!account.exposed) return;
    json::array warnings = array_of(reply["warnings"]);
    warnings.emplace_back("its epsilon leaves out earlier uses without differential privacy");
    reply["warnings"] = std::move(warnings);
  });
}

Clearance::Cleared Clearance::clear(json::object reply, Blob update, const Blob& model,
                                    const Spool& spool, const std::stop_token& stop) const {
  const json::object outline = update ? object_of(reply["outline"]) : json::object();
  reply.erase("outline");
  if (update) check_samples(member(outline, "samples"));
  for (const std::string_view when : {"before", "after"}) {
    if (reply.contains(when)) check_samples(member(reply[when], "samples"));
  }

  Cleared cleared;
  const auto check = [](const std::optional<std::string>& fault) {
    if (fault) throw UsageError(rejection(*fault));
  };
  if (privacy_ && !privacy_->per_sample) {
    // An error about its numbers would tell of the data, without noise.
    check(form_fault_in(update, model));
    update =
        clip_and_blur(update, model, parameters_, privacy_->clip, privacy_->sigma, spool, stop);
  }
  if (update && (privacy_ || secure_nodes_ != 0)) check(fault_in(update, model));
  if (update && secure_nodes_ != 0) {
    cleared.summand = {update, model, count_of(reply["samples"]), secure_nodes_};
    check(range_fault_in(*cleared.summand));
  } else {
    cleared.update = update;
  }
  charge(outline, reply);

  const auto keep = [&](std::initializer_list<std::string_view> keys) {
    for (const std::string_view key : keys) {
      if (reply.contains(key)) cleared.reply[key] = reply[key];
    }
  };
  keep({"device", "warnings", "epsilon", "delta"});
  if (statistics_) keep({"samples", "steps"});
  if (tells_losses()) keep({"loss", "before", "after", "training_s", "cpu_s"});
  return cleared;
}

}  // namespace ripstop::federated
