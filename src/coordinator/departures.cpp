// What the coordinator does when a worker fails, is lost, leaves or finishes.
#include <fmt/format.h>

#include "coordinator/coordinator.h"

namespace ripstop {
namespace {

std::string with_details(const std::string& headline, const Fault& fault) {
  return fault.details.empty() ? fmt::format("{}: {}", headline, fault.summary)
                               : fmt::format("{}:\n{}", headline, fault.details);
}

}  // namespace

void Coordinator::handle(WorkerId worker, const Failed& failed) {
  const Fault& fault = failed.fault;
  if (fault.kind == Fault::Kind::kMismatch) {
    refuse(worker, fault.summary);
  } else if (!roster_.at(worker).joined) {
    last_trouble_ = with_details("the script failed before training", fault);
    roster_.log_departure(worker, "exception", "failed before joining: " + fault.summary,
                          fault.details);
    if (fault.kind == Fault::Kind::kExit || settings_.standalone) {
      roster_.retire(worker);
    } else {
      roster_.count_false_start(worker, false);
    }
    effects_.emplace_back(Kill{worker, false});
    remove({worker});
  } else if (failed.engine && (round_ || is_split())) {
    fail_engine(worker, failed);
  } else {
    // Its state may be half updated, and trying again would update the others' twice.
    fail(with_details(fmt::format("worker {} failed {}", worker, failed.place), fault));
  }
}

void Coordinator::fail_engine(WorkerId worker, const Failed& failed) {
  const Request request = pass_;
  if (failed.last_good && !ledger_.saved_at(request.cursor)) {
    save(ledger_.checkpoint(request.cursor), {*failed.last_good});
  }
  const Position position{ledger_.current(), request.cursor.step};
  const bool again =
      !failed_engines_.emplace(position, request.purpose, failed.engine.value()).second;
  if (again || settings_.standalone || failed.fault.kind == Fault::Kind::kExit) {
    fail(with_details(fmt::format("training failed {}{}", again ? "twice " : "", failed.place),
                      failed.fault));
    return;
  }
  last_trouble_ =
      with_details(fmt::format("worker {} failed {}", worker, failed.place), failed.fault);
  roster_.log_departure(worker, "exception",
                        fmt::format("failed {}: {}", failed.place, failed.fault.summary),
                        failed.fault.details);
  effects_.emplace_back(Kill{worker, false});
  handed_off_ = failed.last_good.has_value();
  remove({worker});
  handed_off_ = false;
}

void Coordinator::refuse(WorkerId worker, const std::string& mismatch) {
  if (resuming_) {
    fail(fmt::format("cannot resume {}: {}, or give a new --dir.", settings_.directory.string(),
                     mismatch));
    return;
  }
  const std::string message =
      fmt::format("cannot join the job: {}, then add workers with `ripstop scale`.", mismatch);
  last_trouble_ = fmt::format("worker {} on {} {}", worker, roster_.host_of(worker).name, message);
  roster_.log_departure(worker, "refused", message);
  roster_.retire(worker);
  send(worker, Dismiss{{Outcome::Kind::kFailed, last_trouble_}});
  effects_.emplace_back(Kill{worker, false});
  remove({worker});
}

void Coordinator::finish_script(WorkerId worker, bool led) {
  if (led && roster_.leader() == worker) leader_finished_ = true;
  if (const Seat& seat = roster_.at(worker); seat.joined || seat.recall || ledger_.empty()) {
    roster_.count_finished(worker);
  } else {
    roster_.retire(worker);
    last_trouble_ = fmt::format(
        "the script ended before it had made all the calls that {} has on record.\nUse the script "
        "that the run began with, or give a new --dir.",
        settings_.directory.string());
  }
  roster_.log_departure(worker, "finished");
  roster_.at(worker).phase = Phase::kExiting;
  roster_.at(worker).awaited = false;
}

void Coordinator::dismiss(WorkerId worker) {
  const Seat& seat = roster_.at(worker);
  roster_.log_departure(worker, seat.leaving);
  if (seat.pid != 0) {
    send(worker, Dismiss{{Outcome::Kind::kStopped, "this worker was asked to leave"}});
    effects_.emplace_back(Kill{worker, seat.phase == Phase::kStarting});
  }
  remove({worker});
}

void Coordinator::lose(WorkerId worker, std::string_view cause, const std::string& message,
                       bool by_signal) {
  if (roster_.at(worker).phase == Phase::kExiting) {
    remove({worker});  // It has finished, and its departure is on record.
    return;
  }
  if (roster_.at(worker).phase == Phase::kMonitor) {
    lose_monitor(worker, message);
    return;
  }
  last_trouble_ = fmt::format("worker {} {}", worker, message);
  const bool joined = roster_.at(worker).joined;
  const bool wanted = roster_.at(worker).leaving.empty();
  roster_.log_departure(worker, cause, message);
  if (!joined) {
    roster_.count_false_start(worker, by_signal);
    last_trouble_ = fmt::format(
        "the job makes no progress: its workers end before they train. Last, {}.\nLook in {} for "
        "the cause.",
        last_trouble_, (settings_.directory / "logs").string());
  }
  remove({worker});
  // Enough for the whole roster to be lost three times over.
  if (joined && wanted && ++setbacks_ > (3 * roster_.target()) + 2) {
    fail(fmt::format(
        "the job makes no progress: it has lost {} workers without getting past step {}. Last, "
        "{}.\nLook in {} for the cause, such as a crash or too little memory.",
        setbacks_, furthest_.second, last_trouble_, (settings_.directory / "logs").string()));
  }
}

void Coordinator::remove(const std::vector<WorkerId>& workers) {
  std::vector<WorkerId> members;
  for (const WorkerId worker : workers) {
    if (roster_.at(worker).phase == Phase::kMember) members.push_back(worker);
    roster_.host_of(worker).trouble = last_trouble_;
    roster_.erase(worker);
    balancer_.forget(worker);
    barrier_.digests.erase(worker);
    barrier_.copies.erase(worker);
    if (barrier_.surveyor == worker) barrier_.surveyor.reset();
    for (auto& [stage, part] : barrier_.parts) {
      if (part.donor == worker) part.donor.reset();
    }
  }
  if (members.empty()) return;
  tickets_.failures = 0;
  if (roster_.members().empty()) {
    roll_back();
    return;
  }
  if (round_) round_->lose(members);
  // Between calls a survivor may be past its `if is_leader()`. Then nobody leads until the next
  // call, and if there is none, a new worker runs the script's end as the leader.
  if (ledger_.open()) roster_.elect();
}

void Coordinator::roll_back() {
  round_.reset();
  tickets_.groups.clear();
  yet_to_arrive_ = 0;
  barrier_ = {};
  halting_ = false;
  const std::optional<OpenCall>& open = ledger_.open();
  if (!open || !ledger_.training() || resuming_) return;
  replaying_ = true;
  const std::uint64_t from = cursor_.step;
  cursor_ = open->file ? open->cursor : ledger_.start();
  if (!handed_off_) log_rollback(cursor_.step, from);
}

void Coordinator::log_rollback(std::uint64_t step, std::uint64_t from_step) {
  effects_.emplace_back(
      Event{"rollback", {{"step", step}, {"from_step", from_step}, {"call", ledger_.current()}}});
}

void Coordinator::conclude_if_over() {
  const bool no_members = roster_.members().empty();
  const bool script_ended = leader_finished_ && !ledger_.open();
  const bool no_workers = roster_.seats().size() == roster_.in(Phase::kMonitor).size();
  // A script that never trains has no members; then all its workers may finish.
  const bool awaited =
      ledger_.empty() ? !no_workers : !no_members || !roster_.in(Phase::kExiting).empty();
  if (script_ended && (!awaited || stopping_)) {
    abort({Outcome::Kind::kFinished, {}});
  } else if (stopping_ && (no_members || !ledger_.training())) {
    abort({Outcome::Kind::kStopped, *stopping_});  // There is nothing new to save.
  } else if (no_workers) {
    fail(last_trouble_);
  }
}

}  // namespace ripstop
