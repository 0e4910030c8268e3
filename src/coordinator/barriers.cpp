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
    conclude_if_over();
    if (concluded_) return;
    skip_finished_calls();
    release_monitor();
    const std::vector<WorkerId> members = roster_.members();
    const auto arrived = [this](WorkerId worker) { return roster_.at(worker).request.has_value(); };
    if (members.empty()) {
      regroup();
    } else if (round_) {
      if (const auto result = round_->advance(members)) commit(Request(round_->request()), *result);
    } else if (std::ranges::all_of(members, arrived)) {
      cross_barrier(members);
    }
  }
}

void Coordinator::staff() {
  if (stopping_ || (leader_finished_ && !ledger_.open())) return;
  for (const WorkerId worker : roster_.staff()) {
    // With nothing to catch up on, a worker can lead from the script's first line.
    if (ledger_.empty() && !roster_.leader()) roster_.appoint(worker);
  }
  for (const Stage stage : {Stage::kStarting, Stage::kWaiting}) {
    for (const WorkerId worker : roster_.in(stage)) {
      if (!roster_.at(worker).leaving.empty()) dismiss(worker);
    }
  }
}

std::vector<WorkerId> Coordinator::waiting_at(std::uint32_t call) const {
  std::vector<WorkerId> workers = roster_.in(Stage::kWaiting);
  std::erase_if(workers, [&](WorkerId worker) { return roster_.seats().at(worker).call != call; });
  return workers;
}

void Coordinator::skip(WorkerId worker) {
  const FinishedCall& call = ledger_.manifest().finished.at(roster_.at(worker).call);
  send(worker, Skip{call.cursor, call.result, call.metrics, stored(call.file)});
}

void Coordinator::skip_finished_calls() {
  // A worker is held at the newest call. If that turns out to be the script's last, it is not
  // needed, or else it is needed as the leader.
  const std::uint32_t calls_begun = ledger_.current() + (ledger_.open() ? 1 : 0);
  for (const WorkerId worker : roster_.in(Stage::kWaiting)) {
    if (roster_.at(worker).call + 1 >= calls_begun) continue;
    roster_.at(worker).stage = Stage::kStarting;
    skip(worker);
  }
}

void Coordinator::regroup() {
  const std::vector<WorkerId> waiting = roster_.in(Stage::kWaiting);
  const bool more_coming =
      !roster_.in(Stage::kStarting).empty() && gathering_for_ < settings_.gather_for;
  if (waiting.empty() || more_coming || (leader_finished_ && !ledger_.open())) return;

  const std::optional<OpenCall>& open = ledger_.open();
  first_state_shared_ = !open || open->file || !ledger_.starts_job();
  for (const WorkerId worker : waiting) {
    roster_.at(worker).stage = Stage::kMember;
    if (open) {
      send(worker, Admit{open->cursor, stored(open->file)});
    } else {
      roster_.join(worker);
      roster_.elect();
      skip(worker);
    }
  }
}

void Coordinator::cross_barrier(const std::vector<WorkerId>& members) {
  const Request request = roster_.at(members.front()).request.value();
  for (const WorkerId worker : members) {
    const Request& other = roster_.at(worker).request.value();
    if (other == request) continue;
    if (other.draw != request.draw && other.cursor == request.cursor &&
        other.purpose == request.purpose) {
      fail(fmt::format(
          "workers {} and {} have drawn different samples for epoch {}.\nA sampler must depend "
          "only on carried state and on seeded generators, such as torch's.",
          members.front(), worker, request.cursor.epoch));
      return;
    }
    const bool alike = describe(other) == describe(request);
    fail(fmt::format(
        "the workers have parted ways: worker {} {} while worker {} {}.\nEvery worker must make "
        "the same calls. Use job.stop() to end the loop from one worker.",
        members.front(), describe(request), worker,
        alike ? "does so with other options or results" : describe(other)));
    return;
  }
  leader_finished_ = false;
  roster_.elect();
  // What was asked at this barrier must be answered here, even if the need for it has passed.
  const auto unanswered = [](const auto& item) { return !item.second; };
  if ((barrier_.donor && !barrier_.state) || std::ranges::any_of(barrier_.digests, unanswered)) {
    return;
  }
  if (request.purpose == Purpose::kBoundary) {
    cross_boundary(request);
  } else if (request.purpose == Purpose::kEnd) {
    end_call(request);
  } else {
    release_barrier();
    round_.emplace(request, members, effects_);
  }
}

void Coordinator::cross_boundary(const Request& request) {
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
      for (const WorkerId worker : roster_.members()) send(worker, Halt{});
      return;
    }
    if ((audit_due(cursor_.step) && !audit(cursor_)) || !checkpoint_if_due(request)) return;
    if (stopping_) {
      abort({Outcome::Kind::kStopped, *stopping_});
      return;
    }
    if (!admit_joiners(cursor_)) return;
    handed_off_ = ledger_.saved_at(cursor_);
    for (const WorkerId worker : roster_.members()) {
      if (!roster_.at(worker).leaving.empty()) dismiss(worker);
    }
    handed_off_ = false;
  }
  release_barrier();
  const std::vector<WorkerId> members = roster_.members();
  const auto workers = static_cast<std::uint32_t>(members.size());
  for (std::uint32_t rank = 0; rank < workers; ++rank) send(members[rank], Proceed{rank, workers});
}

bool Coordinator::share_first_state(const Cursor& cursor) {
  const std::vector<WorkerId> members = roster_.members();
  if (first_state_shared_ || members.size() == 1) return first_state_shared_ = true;
  const std::optional<BufferId> state = capture();
  if (!state) return false;
  for (const WorkerId worker : members) {
    if (worker == state->owner) continue;
    roster_.at(worker).request.reset();
    send(worker, Admit{cursor, state});
  }
  first_state_shared_ = true;
  return false;
}

bool Coordinator::checkpoint_if_due(const Request& request) {
  const bool all_leaving = std::ranges::none_of(
      roster_.members(), [this](WorkerId worker) { return roster_.at(worker).leaving.empty(); });
  // A replay saves where the trouble was, so that it is not paid for again if the trouble recurs.
  const bool replayed = replaying_ && furthest_ == Position{ledger_.current(), cursor_.step};
  const bool due = request.checkpoint_due || stopping_ || all_leaving || replayed ||
                   since_checkpoint_ >= settings_.checkpoint_interval;
  if (!due || ledger_.saved_at(cursor_)) return true;
  // Waiting for the previous write bounds the memory that a slow disk can tie up.
  if (saves_running_ > 0 || !audit(cursor_)) return false;
  const std::optional<BufferId> state = capture();
  if (state) save(ledger_.checkpoint(cursor_), *state);
  return state.has_value();
}

bool Coordinator::admit_joiners(const Cursor& cursor) {
  const std::vector<WorkerId> joiners = waiting_at(ledger_.current());
  if (joiners.empty()) return true;
  if (const std::optional<BufferId> state = capture()) {
    for (const WorkerId worker : joiners) {
      roster_.at(worker).stage = Stage::kMember;
      send(worker, Admit{cursor, state});
    }
  }
  return false;
}

void Coordinator::end_call(const Request& request) {
  const bool training = ledger_.training();
  std::optional<BufferId> file;
  if (request.checkpoint_due) {
    if (saves_running_ > 0 || (training && !audit(request.cursor))) return;
    file = capture();
    if (!file) return;
  }
  const Manifest& manifest =
      ledger_.finish(request, std::exchange(halting_, false), training ? Metrics{} : metrics_);
  if (file) save(manifest, *file);
  cursor_ = request.cursor;
  setbacks_ = 0;
  if (stopping_) {
    abort({Outcome::Kind::kStopped, *stopping_});
    return;
  }
  release_barrier();
  for (const WorkerId worker : roster_.members()) {
    roster_.at(worker).busy_for.reset();
    send(worker, Proceed{});
  }
}

void Coordinator::commit(const Request& request, const Commit& commit) {
  round_.reset();
  monitor_losses_ = 0;
  metrics_ = commit.metrics;
  const std::vector<WorkerId> members = roster_.members();
  for (const WorkerId worker : members) {
    roster_.at(worker).busy_for = Millis(0);
    send(worker, commit);
  }
  std::uint64_t samples = request.samples;
  for (const ShardProgress& shard : commit.shards) samples += shard.samples;
  if (request.purpose == Purpose::kEvaluate)
    log_pass("eval", ledger_.current(), request.cursor, samples, metrics_);
  if (request.purpose != Purpose::kGradient) return;

  for (const WorkerId worker : members) roster_.at(worker).engines = 0;
  for (const Piece& piece : commit.pieces) {
    const auto seat = roster_.seats().find(piece.sum.value().owner);
    if (seat != roster_.seats().end()) seat->second.engines += piece.engines.size();
  }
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
  if (barrier_.audited || members.size() == 1) return true;
  if (barrier_.digests.empty()) {
    for (const WorkerId worker : members) {
      barrier_.digests[worker];
      send(worker, Audit{});
    }
    return false;
  }
  for (const auto& [worker, digests] : barrier_.digests) {
    const auto& [first, expected] = *barrier_.digests.begin();
    const auto [ours, theirs] = std::ranges::mismatch(expected.value(), digests.value());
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

void Coordinator::save(const Manifest& manifest, BufferId content) {
  effects_.emplace_back(Save{manifest, content});
  ++saves_running_;
  since_checkpoint_ = {};
}

void Coordinator::release_barrier() {
  barrier_ = {};
  // Every member is here, so none still reads what an earlier message named.
  effects_.emplace_back(Sweep{});
  for (const WorkerId worker : roster_.members()) {
    roster_.at(worker).request.reset();
    roster_.at(worker).busy_for = Millis(0);
  }
}

}  // namespace ripstop
