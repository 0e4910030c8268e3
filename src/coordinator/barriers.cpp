// The coordinator's way forward: admitting workers, boundaries, commits and the ends of calls.
// A function that returns bool says whether its part is done, or has to wait for a message.
#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "coordinator/coordinator.h"
#include "coordinator/sum_round.h"

namespace ripstop {
namespace {

/// Drift mostly shows at once, so audits are dense at first and cheap in the long run.
bool audit_due(std::uint64_t step) {
  return step != 0 && (std::has_single_bit(step) || step % 128 == 0);
}

std::optional<BufferId> stored(std::optional<CheckpointNumber> file) {
  return file ? std::optional(BufferId{kStore, *file}) : std::nullopt;
}

std::vector<BufferId> as_state(std::optional<CheckpointNumber> file) {
  return file ? std::vector{BufferId{kStore, *file}} : std::vector<BufferId>{};
}

}  // namespace

bool Coordinator::Barrier::awaits_answer() const {
  const auto unanswered = [](const auto& item) { return !item.second; };
  const auto promised = [](const auto& item) { return item.second.donor && !item.second.state; };
  return surveyor || std::ranges::any_of(parts, promised) ||
         std::ranges::any_of(digests, unanswered) || std::ranges::any_of(copies, unanswered);
}

void Coordinator::advance() {
  // Each part may enable an earlier one, and every change shows as an effect.
  for (std::size_t seen = SIZE_MAX; !concluded_ && seen != effects_.size();) {
    seen = effects_.size();
    staff();
    release_monitor();
    if (!judge_reports()) return;
    release_idle_hosts();
    conclude_if_over();
    if (concluded_) return;
    enter_early_calls();
    skip_finished_calls();
    move_members();
  }
}

void Coordinator::move_members() {
  if (round_ && round_->broken()) restart_pass();
  if (!round_) {
    const std::vector<WorkerId> members = roster_.members();
    const auto arrived = [this](WorkerId worker) { return roster_.at(worker).request.has_value(); };
    yet_to_arrive_ = members.size() - std::ranges::count_if(members, arrived);
    if (members.empty()) {
      regroup();
    } else if (yet_to_arrive_ == 0) {
      cross_barrier(members);
    }
  }
  if (!round_ || concluded_) return;
  if (auto result = round_->advance()) commit(std::move(*result));
}

void Coordinator::staff() {
  if (stopping_ || (leader_finished_ && !ledger_.open())) return;
  for (const WorkerId worker : roster_.staff()) {
    // With nothing to catch up on, a worker can lead from the script's first line.
    if (ledger_.empty() && !roster_.leader()) roster_.appoint(worker);
  }
  for (const Phase phase : {Phase::kStarting, Phase::kWaiting}) {
    for (const WorkerId worker : roster_.in(phase)) {
      // One that has the state may be the last, and then saves it first.
      const Seat& seat = roster_.at(worker);
      if (!seat.leaving.empty() && !seat.awaited && !seat.report) dismiss(worker);
    }
  }
}

std::vector<WorkerId> Coordinator::waiting_at(std::uint32_t call) const {
  std::vector<WorkerId> workers = roster_.in(Phase::kWaiting);
  std::erase_if(workers, [&](WorkerId worker) {
    const Seat& seat = roster_.seats().at(worker);
    return seat.call != call || seat.reached == Reached::kEnd;
  });
  return workers;
}

void Coordinator::skip(WorkerId worker) {
  const FinishedCall& call = ledger_.manifest().finished.at(roster_.at(worker).call);
  send(worker,
       Skip{call.cursor, call.result, call.metrics, stored(call.file), ledger_.manifest().threads});
}

void Coordinator::enter_early_calls() {
  for (const WorkerId worker : roster_.in(Phase::kStarting)) {
    if (const std::optional<Enter> entry = roster_.at(worker).early) handle(worker, *entry);
  }
}

void Coordinator::skip_finished_calls() {
  // Once it is on disk, the checkpoint that they map costs no memory.
  for (const WorkerId worker : saves_running_ == 0 ? roster_.members() : std::vector<WorkerId>{}) {
    if (std::exchange(roster_.at(worker).owed_whole, false)) skip(worker);
  }
  // A worker is held at the newest call. If that turns out to be the script's last, it is not
  // needed, or else it is needed as the leader.
  const std::uint32_t calls_begun = ledger_.current() + (ledger_.open() ? 1 : 0);
  for (const WorkerId worker : roster_.in(Phase::kWaiting)) {
    if (roster_.at(worker).call + 1 >= calls_begun) continue;
    roster_.at(worker).phase = Phase::kStarting;
    skip(worker);
  }
}

void Coordinator::regroup() {
  const std::optional<OpenCall>& open = ledger_.open();
  // The job goes back, and a new worker takes the place of one that cannot.
  for (const Phase phase : {Phase::kStarting, Phase::kWaiting}) {
    for (const WorkerId worker : roster_.in(phase)) {
      Seat& seat = roster_.at(worker);
      const bool within = phase == Phase::kWaiting && open && seat.call == ledger_.current();
      const bool can_go_back = seat.reached == Reached::kNothing ||
                               (seat.reached == Reached::kBoundary && open && open->file);
      if (seat.early || (within && !can_go_back)) {
        seat.leaving = "ahead";
        dismiss(worker);
      }
    }
  }
  const std::vector<WorkerId> waiting = roster_.in(Phase::kWaiting);
  const bool more_coming =
      !roster_.in(Phase::kStarting).empty() && gathering_for_ < settings_.rules.gather_for;
  if (waiting.empty() || more_coming || (leader_finished_ && !open)) return;
  if (open && !enough_for_stages(waiting_at(ledger_.current()).size())) return;

  first_state_shared_ = !open || open->file || !ledger_.starts_job();
  for (const WorkerId worker : waiting) {
    roster_.at(worker).phase = Phase::kMember;
    if (open) {
      send(worker, Admit{open->cursor, as_state(open->file), ledger_.manifest().threads});
    } else {
      roster_.join(worker);
      roster_.elect();
      skip(worker);
    }
  }
}

void Coordinator::cross_barrier(const std::vector<WorkerId>& members) {
  if (!all_agree(members)) return;
  const Request request = roster_.at(members.front()).request.value();
  leader_finished_ = false;
  roster_.elect();
  // What was asked at this barrier must be answered here, even if the need for it has passed.
  if (barrier_.awaits_answer()) return;
  if (is_split() && !can_hold_every_stage(members)) {
    disband();
  } else if (request.purpose == Purpose::kBoundary) {
    cross_boundary(request, members);
  } else if (request.purpose == Purpose::kEnd) {
    end_call(request);
  } else {
    begin_round(request, members);
  }
}

void Coordinator::begin_round(const Request& request, const std::vector<WorkerId>& members) {
  pass_ = request;
  if (is_split()) {
    begin_pipeline_round(members);
    return;
  }
  std::vector<Member> placed;
  placed.reserve(members.size());
  for (const WorkerId worker : members) {
    const Seat& seat = roster_.at(worker);
    placed.push_back({worker, seat.host, seat.offer});
  }
  release_barrier();
  const auto counts = request.purpose == Purpose::kGradient
                          ? balancer_.place_step(members, request.engines)
                          : balancer_.place(members, request.engines);
  round_ = std::make_unique<SumRound>(request, std::move(placed), counts, tickets_, effects_);
}

void Coordinator::cross_boundary(const Request& request, std::vector<WorkerId> members) {
  cursor_ = request.cursor;
  if (const Position position{ledger_.current(), cursor_.step}; position > furthest_) {
    furthest_ = position;
    setbacks_ = 0;
    replaying_ = false;
  }
  if (is_split() && !assign_stages(cursor_, members)) return;
  if (is_split() && !ledger_.open()->file) {
    std::vector<BufferId> parts = saves_running_ == 0 ? capture_all() : std::vector<BufferId>{};
    if (parts.empty()) return;
    save(ledger_.checkpoint(cursor_), std::move(parts));
  }
  if (!share_first_state(cursor_)) return;
  if (ledger_.training()) {
    // Before any checkpoint here, which would forget that the call was to end.
    if (halting_) {
      release_barrier();
      effects_.emplace_back(Send{roster_.members(), Halt{}});
      return;
    }
    if ((audit_due(cursor_.step) && !audit(cursor_)) || !checkpoint_if_due(request)) return;
    if (stopping_) {
      abort({Outcome::Kind::kStopped, *stopping_});
      return;
    }
    if (!admit_joiners(cursor_)) return;
    handed_off_ = ledger_.saved_at(cursor_);
    std::erase_if(members, [this](WorkerId worker) {
      const bool leaves = !roster_.at(worker).leaving.empty();
      if (leaves) dismiss(worker);
      return leaves;
    });
    const bool incomplete = is_split() && !members.empty() && !can_hold_every_stage(members);
    if (incomplete) disband();
    handed_off_ = false;
    if (incomplete || !enough(members.size())) return;
  }
  release_barrier();
  const auto has_device = [this](WorkerId worker) { return roster_.at(worker).device != "cpu"; };
  effects_.emplace_back(Send{members, Proceed{static_cast<std::uint32_t>(members.size()),
                                              std::ranges::any_of(members, has_device),
                                              ledger_.open().value().cursor.epoch}});
}

bool Coordinator::enough(std::size_t members) {
  if (members == 0) return false;
  const bool too_few = members < settings_.rules.min_workers;
  if (std::exchange(paused_, too_few) != too_few) log_pause(members);
  return !too_few;
}

void Coordinator::log_pause(std::size_t workers) {
  const std::uint32_t least = settings_.rules.min_workers;
  const std::string message = fmt::format(
      "the job has {} of the {} workers that {} asks for", workers, std::max(least, stages()),
      stages() > least ? fmt::format("stages={}", stages()) : "--min-workers");
  effects_.emplace_back(
      Event{paused_ ? "pause" : "continue", {{"step", cursor_.step}, {"message", message}}});
}

bool Coordinator::share_first_state(const Cursor& cursor) {
  if (first_state_shared_) return true;
  const std::vector<WorkerId> members = roster_.members();
  if (members.size() == 1) return first_state_shared_ = true;
  const std::vector<BufferId> parts = capture_all();
  if (parts.empty()) return false;
  for (const WorkerId worker : members) {
    if (worker == parts.front().owner) continue;
    admit(worker, cursor, parts, roster_.at(worker).stage.value_or(0));
  }
  first_state_shared_ = true;
  return false;
}

bool Coordinator::checkpoint_if_due(const Request& request) {
  const bool last_copy_leaves = std::ranges::min(holders(true)) == 0;
  // A replay saves where the trouble was, so that it is not paid for again if the trouble recurs.
  const bool replayed = replaying_ && furthest_ == Position{ledger_.current(), cursor_.step};
  const bool due = request.checkpoint_due || stopping_ || last_copy_leaves || replayed ||
                   (paused_ && cursor_.step > 0) ||
                   since_checkpoint_ >= settings_.rules.checkpoint_interval;
  if (!due || ledger_.saved_at(cursor_)) return true;
  // Waiting for the previous write bounds the memory that a slow disk can tie up.
  if (saves_running_ > 0 || !audit(cursor_)) return false;
  const std::vector<BufferId> parts = capture_everywhere();
  if (!parts.empty()) save(ledger_.checkpoint(cursor_), parts);
  return !parts.empty();
}

bool Coordinator::admit_joiners(const Cursor& cursor) {
  const std::map<WorkerId, std::uint32_t> places = places_for(waiting_at(ledger_.current()));
  bool captured = true;
  for (const auto& [worker, stage] : places) captured &= capture(stage).has_value();
  if (!captured) return false;
  for (const auto& [worker, stage] : places) admit(worker, cursor, {capture(stage).value()}, stage);
  return places.empty();
}

void Coordinator::admit(WorkerId worker, const Cursor& cursor, std::vector<BufferId> state,
                        std::uint32_t stage) {
  Seat& seat = roster_.at(worker);
  seat.phase = Phase::kMember;
  seat.request.reset();
  Admit admission{cursor, std::move(state), ledger_.manifest().threads};
  if (is_split()) {
    seat.stage = stage;
    admission.assignment = {stage, split_.value()};
  }
  send(worker, std::move(admission));
}

void Coordinator::end_call(const Request& request) {
  const bool training = ledger_.training();
  std::vector<BufferId> file;
  if (request.checkpoint_due) {
    if (saves_running_ > 0 || (training && !audit(request.cursor))) return;
    file = capture_everywhere();
    if (file.empty()) return;
  }
  const Manifest& manifest =
      ledger_.finish(request, std::exchange(halting_, false), training ? Metrics{} : metrics_);
  if (!file.empty()) {
    save(manifest, file);
  } else {
    effects_.emplace_back(Note{manifest});
  }
  cursor_ = request.cursor;
  setbacks_ = 0;
  if (stopping_) {
    abort({Outcome::Kind::kStopped, *stopping_});
    return;
  }
  release_barrier();
  const std::vector<WorkerId> members = roster_.members();
  for (const WorkerId worker : members) {
    Seat& seat = roster_.at(worker);
    seat.busy_for.reset();
    seat.owed_whole = std::exchange(seat.stage, std::nullopt).has_value();
  }
  if (!is_split()) effects_.emplace_back(Send{members, Proceed{}});
  stages_.reset();
  split_.reset();
}

void Coordinator::commit(Commit result) {
  const Request& request = pass_;
  const std::vector<WorkerId> members = roster_.members();
  monitor_losses_ = tickets_.failures = 0;
  metrics_ = result.metrics;
  std::uint64_t samples = request.samples;
  for (const ShardProgress& shard : result.shards) samples += shard.samples;
  // The event goes first, so that a host whose workers have gone on has it.
  if (request.purpose == Purpose::kEvaluate) {
    log_pass("eval", ledger_.current(), request.cursor, samples, metrics_);
  } else if (request.purpose == Purpose::kGradient) {
    std::map<WorkerId, std::uint32_t> engines = round_->engines_by_worker();
    for (const WorkerId worker : members) roster_.at(worker).engines = engines[worker];
    cursor_.step = request.cursor.step + 1;
    Metrics others = metrics_;
    loss_ = nullptr;
    if (const auto loss = std::ranges::find(others, "loss", &Metric::name); loss != others.end()) {
      loss_ = loss->value;
      others.erase(loss);
    }
    log_pass("step", ledger_.current(), request.cursor, samples, others,
             {{"loss", loss_},
              {"workers", members.size()},
              {"end_step", request.end_step ? json::value(*request.end_step) : nullptr}});
  }
  for (const WorkerId worker : members) roster_.at(worker).busy_for = Millis(0);
  result.halting = halting_;
  round_->deliver(std::move(result));
  round_.reset();
}

void Coordinator::log_pass(std::string event, std::uint32_t call, const Cursor& cursor,
                           std::uint64_t samples, const Metrics& metrics,
                           const json::object& more) {
  json::object fields{{"step", cursor.step}, {"epoch", cursor.epoch}};
  fields.insert(more.begin(), more.end());
  fields["samples"] = samples;
  fields["call"] = call;
  fields["job"] = ledger_.spec_of(call).job;
  json::object& means = fields["metrics"].emplace_object();
  for (const Metric& metric : metrics) means[metric.name] = metric.value;
  effects_.emplace_back(Event{std::move(event), std::move(fields)});
}

void Coordinator::release_barrier(bool sweep) {
  barrier_ = {};
  // Every member is here, so none still reads what an earlier message named.
  if (sweep) effects_.emplace_back(Sweep{});
  yet_to_arrive_ = 0;
  for (auto& [worker, seat] : roster_.seats()) {
    if (seat.phase != Phase::kMember) continue;
    seat.request.reset();
    seat.offer.reset();
    seat.busy_for = Millis(0);
    ++yet_to_arrive_;
  }
}

}  // namespace ripstop
