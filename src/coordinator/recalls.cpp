// The workers that outlive a coordinator, or their host's link to it.
//
// Workers hold all the state, so a new coordinator only has to learn where each stands. It recalls
// them, and makes members of those that are furthest. They begin their pass again. Any other has
// missed a commit: it finishes that step alone, which gives the same bits, and joins anew.
#include "base/overloaded.h"
#include "coordinator/coordinator.h"

namespace ripstop {

bool Coordinator::is_stale(WorkerId worker, const ToCoordinator& message) {
  Seat& seat = roster_.at(worker);
  if (const auto* answer = std::get_if<Recalled>(&message)) {
    if (seat.recall != answer->ticket) return true;
    seat.recall.reset();
    seat.awaited = false;
    seat.device = answer->device;
    if (answer->request) seat.report = *answer;
    return false;
  }
  return seat.recall && !is_any<StopJob, Leave, WantMonitor, Finished, Failed>(message);
}

bool Coordinator::judge_reports() {
  std::vector<WorkerId> reporters;
  bool awaited = false;
  bool has_members = false;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (seat.report) reporters.push_back(worker);
    awaited |= seat.awaited;
    has_members |= seat.phase == Phase::kMember;
  }
  if (!has_members) {
    if (awaited) return false;
    adopt_furthest(reporters);
  }
  for (const WorkerId worker : reporters) {
    Seat& seat = roster_.at(worker);
    seat.report.reset();
    if (seat.phase != Phase::kMember) send(worker, Detach{});
  }
  if (std::exchange(owes_rollback_, false) && roster_.members().empty() &&
      cursor_.step > ledger_.manifest().step()) {
    resuming_ = false;
    roll_back();
  }
  return true;
}

void Coordinator::adopt_furthest(const std::vector<WorkerId>& reporters) {
  const std::optional<OpenCall>& open = ledger_.open();
  const Recalled* furthest = nullptr;
  for (const WorkerId worker : reporters) {
    const Recalled& report = roster_.at(worker).report.value();
    if (!open || report.at.call != ledger_.current()) continue;
    if (open->file && report.at.boundary < open->cursor.step) continue;
    if (furthest == nullptr || report.at > furthest->at) furthest = &report;
  }
  if (furthest == nullptr) return;

  const Request& request = furthest->request.value();
  for (const WorkerId worker : reporters) {
    Seat& seat = roster_.at(worker);
    const Recalled& report = seat.report.value();
    halting_ |= report.halting && report.at.call == ledger_.current();
    if (report.at != furthest->at || report.request->across_stages() != request.across_stages())
      continue;
    seat.phase = Phase::kMember;
    seat.call = report.at.call;
    seat.request = report.request;
    if (report.assignment) {
      seat.stage = report.assignment->stage;
      logged_split_ = split_ = report.assignment->split;
    }
    roster_.join(worker);
  }
  resuming_ = false;
  stages_ = furthest->stages;
  metrics_ = furthest->metrics;
  first_state_shared_ = !ledger_.starts_job() || request.purpose != Purpose::kBoundary ||
                        request.cursor.step != ledger_.start().step;
  const std::uint64_t next = request.cursor.step + (request.purpose == Purpose::kRepeat ? 1 : 0);
  if (next + 1 < cursor_.step) log_rollback(next, cursor_.step);
  cursor_ = request.cursor;
  cursor_.step = next;
}

}  // namespace ripstop
