// The coordinator's way forward: admitting workers, boundaries, commits and the ends of calls.
// A function that returns bool says whether its part is done, or has to wait for a message.
#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "coordinator/coordinator.h"

namespace ripstop {
namespace {

/// Drift mostly shows at once, so audits are dense at first and cheap in the long run.
bool audit_due(std::uint64_t step) {
  return step != 0 && (std::has_single_bit(step) || step % 128 == 0);
}

std::string describe(const Request& request) {
  const std::uint64_t step = request.cursor.step;
  switch (request.purpose) {
    case Purpose::kBoundary:
      return fmt::format("goes on to step {}", step);
    case Purpose::kEvaluate:
      return fmt::format("evaluates {} samples", request.samples);
    case Purpose::kEnd:
      return fmt::format("leaves the loop before step {}", step);
    default:
      return fmt::format("runs the inner loop of step {}", step);
  }
}

std::optional<BufferId> stored(std::optional<CheckpointNumber> file) {
  return file ? std::optional(BufferId{kStore, *file}) : std::nullopt;
}

}  // namespace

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

  first_state_shared_ = !open || open->file || !ledger_.starts_job();
  for (const WorkerId worker : waiting) {
    roster_.at(worker).phase = Phase::kMember;
    if (open) {
      send(worker, Admit{open->cursor, stored(open->file), ledger_.manifest().threads});
    } else {
      roster_.join(worker);
      roster_.elect();
      skip(worker);
    }
  }
}

bool Coordinator::all_agree(const std::vector<WorkerId>& members) {
  const Request& request = roster_.at(members.front()).request.value();
  for (const WorkerId worker : members) {
    const Request& other = roster_.at(worker).request.value();
    if (other == request) continue;
    const bool same_pass = other.cursor == request.cursor && other.purpose == request.purpose;
    if (same_pass && other.on_device != request.on_device) {
      fail(fmt::format(
          "only one of workers {} and {} keeps its own sums.\nGive begin_gradient DeviceSums when "
          "Step::on_devices says so, and only then.",
          members.front(), worker));
      return false;
    }
    if (same_pass && other.layout != request.layout) {
      fail(fmt::format(
          "workers {} and {} do not train the same parameters.\nFreeze, unfreeze and add "
          "parameters on every worker at the same step, outside the inner loop.",
          members.front(), worker));
      return false;
    }
    if (same_pass && other.fused != request.fused) {
      fail(fmt::format(
          "only one of workers {} and {} can take the fused update, so their bits would differ.\n"
          "Give the optimizers the same hooks and options on every worker, or use fused=False.",
          members.front(), worker));
      return false;
    }
    if (same_pass && other.draw != request.draw) {
      fail(fmt::format(
          "workers {} and {} have drawn different samples for epoch {}.\nA sampler must depend "
          "only on carried state and on seeded generators, such as torch's.",
          members.front(), worker, request.cursor.epoch));
      return false;
    }
    const bool alike = describe(other) == describe(request);
    fail(fmt::format(
        "the workers have parted ways: worker {} {} while worker {} {}.\nEvery worker must make "
        "the same calls. Use job.stop() to end the loop from one worker.",
        members.front(), describe(request), worker,
        alike ? "does so with other options or results" : describe(other)));
    return false;
  }
  return true;
}

void Coordinator::cross_barrier(const std::vector<WorkerId>& members) {
  if (!all_agree(members)) return;
  const Request request = roster_.at(members.front()).request.value();
  leader_finished_ = false;
  roster_.elect();
  // What was asked at this barrier must be answered here, even if the need for it has passed.
  const auto unanswered = [](const auto& item) { return !item.second; };
  if ((barrier_.donor && !barrier_.state) || std::ranges::any_of(barrier_.digests, unanswered) ||
      std::ranges::any_of(barrier_.copies, unanswered)) {
    return;
  }
  if (request.purpose == Purpose::kBoundary) {
    cross_boundary(request, members);
  } else if (request.purpose == Purpose::kEnd) {
    end_call(request);
  } else {
    begin_round(request, members);
  }
}

void Coordinator::begin_round(const Request& request, const std::vector<WorkerId>& members) {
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
  round_.emplace(request, std::move(placed), counts, tickets_, effects_);
}

void Coordinator::cross_boundary(const Request& request, std::vector<WorkerId> members) {
  cursor_ = request.cursor;
  if (const Position position{ledger_.current(), cursor_.step}; position > furthest_) {
    furthest_ = position;
    setbacks_ = 0;
    replaying_ = false;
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
    handed_off_ = false;
    if (!enough(members.size())) return;
  }
  release_barrier();
  const auto has_device = [this](WorkerId worker) { return roster_.at(worker).device != "cpu"; };
  effects_.emplace_back(Send{members, Proceed{static_cast<std::uint32_t>(members.size()),
                                              std::ranges::any_of(members, has_device)}});
}

bool Coordinator::enough(std::size_t members) {
  if (members == 0) return false;
  const bool too_few = members < settings_.rules.min_workers;
  if (std::exchange(paused_, too_few) == too_few) return !too_few;
  const std::string message =
      fmt::format("the job has {} of the {} workers that --min-workers asks for", members,
                  settings_.rules.min_workers);
  effects_.emplace_back(
      Event{paused_ ? "pause" : "continue", {{"step", cursor_.step}, {"message", message}}});
  return !too_few;
}

bool Coordinator::share_first_state(const Cursor& cursor) {
  if (first_state_shared_) return true;
  const std::vector<WorkerId> members = roster_.members();
  if (members.size() == 1) return first_state_shared_ = true;
  const std::optional<BufferId> state = capture();
  if (!state) return false;
  for (const WorkerId worker : members) {
    if (worker == state->owner) continue;
    roster_.at(worker).request.reset();
    send(worker, Admit{cursor, state, ledger_.manifest().threads});
  }
  first_state_shared_ = true;
  return false;
}

bool Coordinator::checkpoint_if_due(const Request& request) {
  const bool all_leaving = std::ranges::none_of(roster_.seats(), [](const auto& item) {
    return item.second.phase == Phase::kMember && item.second.leaving.empty();
  });
  // A replay saves where the trouble was, so that it is not paid for again if the trouble recurs.
  const bool replayed = replaying_ && furthest_ == Position{ledger_.current(), cursor_.step};
  const bool due = request.checkpoint_due || stopping_ || all_leaving || replayed ||
                   (paused_ && cursor_.step > 0) ||
                   since_checkpoint_ >= settings_.rules.checkpoint_interval;
  if (!due || ledger_.saved_at(cursor_)) return true;
  // Waiting for the previous write bounds the memory that a slow disk can tie up.
  if (saves_running_ > 0 || !audit(cursor_)) return false;
  const std::optional<BufferId> state = capture_everywhere();
  if (state) save(ledger_.checkpoint(cursor_), *state);
  return state.has_value();
}

bool Coordinator::admit_joiners(const Cursor& cursor) {
  const std::vector<WorkerId> joiners = waiting_at(ledger_.current());
  if (joiners.empty()) return true;
  if (const std::optional<BufferId> state = capture()) {
    for (const WorkerId worker : joiners) {
      roster_.at(worker).phase = Phase::kMember;
      send(worker, Admit{cursor, state, ledger_.manifest().threads});
    }
  }
  return false;
}

void Coordinator::end_call(const Request& request) {
  const bool training = ledger_.training();
  std::optional<BufferId> file;
  if (request.checkpoint_due) {
    if (saves_running_ > 0 || (training && !audit(request.cursor))) return;
    file = capture_everywhere();
    if (!file) return;
  }
  const Manifest& manifest =
      ledger_.finish(request, std::exchange(halting_, false), training ? Metrics{} : metrics_);
  if (file) {
    save(manifest, *file);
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
  for (const WorkerId worker : members) roster_.at(worker).busy_for.reset();
  effects_.emplace_back(Send{members, Proceed{}});
}

void Coordinator::commit(Commit result) {
  const Request& request = round_.value().request();
  const std::vector<WorkerId> members = roster_.members();
  monitor_losses_ = 0;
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

bool Coordinator::audit(const Cursor& cursor) {
  const std::vector<WorkerId> members = roster_.members();
  if (barrier_.audited || members.size() == 1 || !ledger_.exact()) return true;
  if (barrier_.digests.empty()) {
    for (const WorkerId worker : members) barrier_.digests[worker];
    effects_.emplace_back(Send{members, Audit{}});
    return false;
  }
  for (const auto& [worker, digests] : barrier_.digests) {
    const auto& [first, expected] = *barrier_.digests.begin();
    const auto [ours, theirs] =
        std::ranges::mismatch(expected.value(), digests.value(), &Digest::agrees_with);
    if (ours == expected->end() && theirs == digests->end()) continue;
    fail(fmt::format(
        "the state of workers {} and {} has drifted apart before step {}: {} differs.\nCode "
        "outside the inner loop must do the same on every worker, and the inner loop must change "
        "only gradients and buffers.",
        first, worker, cursor.step, ours != expected->end() ? ours->name : theirs->name));
    return false;
  }
  return barrier_.audited = true;
}

std::optional<BufferId> Coordinator::capture() {
  if (!barrier_.state && !barrier_.donor) {
    barrier_.donor = roster_.leader();
    send(barrier_.donor.value(), Capture{});
  }
  return barrier_.state;
}

std::optional<BufferId> Coordinator::capture_everywhere() {
  const std::optional<BufferId> state = capture();
  std::set<HostId> served;
  if (barrier_.donor) served.insert(roster_.at(*barrier_.donor).host);
  for (const auto& [worker, copy] : barrier_.copies) served.insert(roster_.at(worker).host);
  bool asked = false;
  for (const WorkerId worker : roster_.members()) {
    if (!served.insert(roster_.at(worker).host).second) continue;
    barrier_.copies[worker];
    send(worker, Capture{.for_own_host = true});
    asked = true;
  }
  return asked ? std::nullopt : state;
}

void Coordinator::save(const Manifest& manifest, BufferId content) {
  Save checkpoint{manifest, content};
  for (const auto& [worker, copy] : barrier_.copies) checkpoint.copies.push_back(copy.value());
  effects_.emplace_back(std::move(checkpoint));
  ++saves_running_;
  since_checkpoint_ = {};
}

void Coordinator::release_barrier() {
  barrier_ = {};
  // Every member is here, so none still reads what an earlier message named.
  effects_.emplace_back(Sweep{});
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
