#include "simulation_checker.h"

#include <cmath>

#include "base/overloaded.h"

namespace ripstop::simulation {
namespace {

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Violation(otherwise);
}

StepKey key_of(const json::object& event) {
  return {static_cast<std::uint32_t>(count_of(event.at("call"))), count_of(event.at("step"))};
}

}  // namespace

void Checker::begin_run(const Manifest& manifest) {
  const bool within_call = manifest.open && manifest.open->file;
  const std::size_t lost = rewind({static_cast<std::uint32_t>(manifest.finished.size()),
                                   within_call ? manifest.open->cursor.step : 0});
  require(lost == 0 || !stopped_in_order_, "a stop lost committed steps");
  if (within_call) ++tally_["resume within a call"];
  joined_.clear();
  departed_.clear();

  leader_.reset();
  stopped_in_order_ = leader_ran_end_ = false;
  saved_ = manifest.number != 0;
  workers_lost_ = 0;
}

void Checker::take_over(const Manifest& ledger, StepKey last_step) {
  rewind(last_step);
  saved_ = ledger.number != 0;
  joined_.clear();
  leader_.reset();
}

std::size_t Checker::rewind(StepKey first) {
  return std::erase_if(committed_, [&](const StepKey& step) { return step >= first; });
}

void Checker::observe(const Effect& effect) {
  if (const auto* send = std::get_if<Send>(&effect)) {
    std::visit(Overloaded{
                   [&](const Welcome& welcome) { lead(send->workers.at(0), welcome.leader); },
                   [&](const Lead& order) { lead(send->workers.at(0), order.leader); },
                   [&](const Skip&) { ++tally_["skipped call"]; },
                   [&](const Reduce&) { ++tally_["reduced slice"]; },
                   [&](const Commit& commit) {
                     if (commit.offers.size() > 1) ++tally_["shared update"];
                   },
                   [&](const Exchange&) { ++tally_["exchange"]; },
                   [&](const Detach&) { ++tally_["detached worker"]; },
                   [&](const Restart&) { ++tally_["restarted pass"]; },
                   [&](const Route& route) {
                     ++tally_[route.spans_hosts() ? "route across hosts" : "route"];
                   },
                   [&](const Halt&) { ++tally_["halt"]; },
                   [](const auto&) {},
               },
               send->message);
  } else if (const auto* event = std::get_if<Event>(&effect)) {
    observe(*event);
  } else if (const auto* conclusion = std::get_if<Conclude>(&effect)) {
    conclude(conclusion->outcome);
  } else if (std::holds_alternative<Save>(effect)) {
    saved_ = true;
  }
}

void Checker::lead(WorkerId worker, bool leads) {
  if (leads) {
    require(!leader_ || leader_ == worker, "two workers lead");
    require(joined_.contains(worker) || !saved_, "a leader is catching up");
    leader_ = worker;
  } else if (leader_ == worker) {
    leader_.reset();
  }
}

void Checker::observe(const Event& event) {
  const json::object& fields = event.fields;
  if (event.name == "step") {
    commit(fields);
  } else if (event.name == "join") {
    if (!committed_.empty() && !joined_.empty()) ++tally_["late join"];
    const auto worker = static_cast<WorkerId>(count_of(fields.at("worker")));
    joined_.insert(worker);
    departed_.erase(worker);  // An eviction can be lost together with its coordinator.
  } else if (event.name == "leave") {
    const auto worker = static_cast<WorkerId>(count_of(fields.at("worker")));
    const std::string cause = string_of(fields.at("cause"));
    ++tally_["leave: " + cause];
    if (cause == "died" || cause == "frozen" || cause == "stuck") ++workers_lost_;
    joined_.erase(worker);
    if (cause != "host") departed_.insert(worker);
    lead(worker, false);
  } else if (event.name == "rollback") {
    // Workers that were cut off may come back with an earlier state than the job had.
    require(joined_.empty() || networked_ || splits_,
            "the job rolled back although a worker had the state");
    if (rewind(key_of(fields)) > 0) ++tally_["rollback"];
    if (!joined_.empty() && splits_) ++tally_["lost stage"];
  }
}

void Checker::commit(const json::object& step) {
  const StepKey key = key_of(step);
  const auto expected = expected_.losses.find(key);
  require(expected != expected_.losses.end(), "a step committed that the script does not take");
  require(committed_.insert(key).second, "a step committed twice");
  // They may also bring a later one.
  if (networked_) committed_.insert(ever_committed_.begin(), ever_committed_.lower_bound(key));
  ever_committed_.insert(key);
  require(std::cmp_equal(std::distance(expected_.losses.begin(), expected) + 1, committed_.size()),
          "a step committed out of order");
  const double loss = step.at("loss").as_double();
  require(loss == expected->second || (std::isnan(loss) && std::isnan(expected->second)),
          "a step's loss is not the reference's");
  require(leader_ && joined_.contains(*leader_), "a step committed without a leader");
  ++tally_["step"];
}

void Checker::script_ended(std::uint64_t digest, bool as_leader) {
  require(digest == expected_.digest, "the final bits are not the reference's");
  leader_ran_end_ |= as_leader;
}

void Checker::conclude(const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kFinished) {
    require((networked_ ? ever_committed_ : committed_).size() == expected_.losses.size(),
            "the job finished without some steps");
    require(leader_ran_end_, "no leader ran the script's end");
  } else if (outcome.kind == Outcome::Kind::kStopped) {
    stopped_in_order_ = !joined_.empty();
  } else {
    // No fault here lasts, but enough of them in a row look like one that does.
    require(workers_lost_ > 5 && outcome.message.starts_with("the job makes no progress"),
            "the job failed: " + outcome.message);
    ++tally_["gave up"];
  }
}

}  // namespace ripstop::simulation
