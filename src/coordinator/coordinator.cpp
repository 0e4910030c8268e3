#include "coordinator/coordinator.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "base/overloaded.h"

namespace ripstop {
namespace {

double seconds(Millis duration) {
  return std::chrono::duration<double>(duration).count();
}

std::string describe(Exit exit) {
  if (exit.signal == 0) return fmt::format("exited with status {}", exit.code);
  const char* name = ::sigabbrev_np(exit.signal);
  return name != nullptr ? fmt::format("was killed by SIG{}", name)
                         : fmt::format("was killed by signal {}", exit.signal);
}

std::string_view state_of(const Seat& seat) {
  if (seat.phase == Phase::kStarting) return "starting";
  return seat.joined ? "training" : "waiting";
}

TimeUse moving_average(const TimeUse& average, const TimeUse& latest) {
  constexpr double kRate = 0.2;
  return {std::lerp(average.loading_s, latest.loading_s, kRate),
          std::lerp(average.computing_s, latest.computing_s, kRate),
          std::lerp(average.waiting_s, latest.waiting_s, kRate)};
}

void add_time_use(json::object& worker, const TimeUse& use) {
  const double total = use.loading_s + use.computing_s + use.waiting_s;
  const auto if_known = [&](double value) { return total > 0 ? json::value(value) : nullptr; };
  const auto share = [&](double part) { return if_known(total > 0 ? part / total : 0); };
  worker["step_time_s"] = if_known(total);
  worker["loading"] = share(use.loading_s);
  worker["computing"] = share(use.computing_s);
  worker["waiting"] = share(use.waiting_s);
}

}  // namespace

Coordinator::Coordinator(RunSettings settings, Manifest manifest,
                         const std::vector<HostEntry>& hosts, const Succession& succession)
    : settings_(std::move(settings)),
      ledger_(std::move(manifest)),
      roster_(effects_, succession.generation),
      tickets_{Ticket{succession.term} << 32},
      resuming_(!ledger_.empty()),
      owes_rollback_(succession.term > 0) {
  cursor_.step = std::max(ledger_.manifest().step(), succession.next_step);
  for (const HostEntry& host : hosts) seat_host(host);
  advance();
}

void Coordinator::started(WorkerId worker, int pid) {
  if (concluded_ || !roster_.has(worker)) {
    effects_.emplace_back(Kill{worker, true});
    return;
  }
  roster_.at(worker).pid = pid;
  // Ten heartbeats fit into the eviction time. They also carry the wish to leave.
  const Millis heartbeat =
      std::clamp(settings_.rules.evict_after.value_or(Millis::max()) / 10, Millis(1), Millis(250));
  send(worker, Welcome{.worker = worker,
                       .leader = roster_.leader() == worker,
                       .seed = ledger_.manifest().seed,
                       .threads = ledger_.manifest().threads,
                       .heartbeat_ms = static_cast<std::uint32_t>(heartbeat.count()),
                       .wants_progress = settings_.rules.step_timeout.has_value(),
                       .monitor = roster_.at(worker).phase == Phase::kMonitor});
}

void Coordinator::receive(WorkerId worker, const ToCoordinator& message) {
  if (concluded_ || !roster_.has(worker)) return;
  Seat& seat = roster_.at(worker);
  seat.silent_for = {};
  if (std::holds_alternative<Heartbeat>(message) || seat.phase == Phase::kExiting) return;
  if (is_stale(worker, message)) return;
  if (seat.phase == Phase::kMonitor) {
    hear_monitor(worker, message);
    advance();
    return;
  }
  // `advance` looks at every seat, so a step must not call it for each.
  const bool within_round = round_ && is_any<Computed, Reduced, Exchanged, Post>(message);
  const bool routine = is_any<Progress>(message) || (seat.joined && is_any<Arrive>(message));
  const std::uint64_t generation = roster_.generation();
  take(worker, message);
  if (!within_round && !routine) {
    advance();
  } else if (within_round || (is_any<Arrive>(message) && yet_to_arrive_ == 0)) {
    const std::uint32_t call = ledger_.current();
    move_members();
    if (generation != roster_.generation() || call != ledger_.current()) advance();
  }
}

void Coordinator::take(WorkerId worker, const ToCoordinator& message) {
  Seat& seat = roster_.at(worker);
  std::visit(Overloaded{
                 [&](const Enter& entry) { handle(worker, entry); },
                 [&](const Arrive& arrival) { handle(worker, arrival); },
                 [&](const Failed& failed) { handle(worker, failed); },
                 [&](const Audited& audited) { barrier_.digests[worker] = audited.digests; },
                 [&](const Captured& captured) {
                   (captured.for_own_host ? barrier_.copies[worker]
                                          : barrier_.parts[seat.stage.value_or(0)].state) =
                       captured.state;
                 },
                 [&](const Divided& divided) { handle(divided); },
                 [&](const Computed& computed) { handle(worker, computed); },
                 [&](const Reduced& reduced) {
                   if (round_) round_->receive(worker, reduced);
                 },
                 [&](const Exchanged& exchanged) {
                   if (round_) round_->receive(worker, exchanged);
                 },
                 [&](const ExchangeFailed& failure) { handle(worker, failure); },
                 [&](const Post& post) {
                   if (round_) round_->receive(post);
                 },
                 [&](const Evaluated& result) {
                   log_pass("eval", seat.call, result.cursor, 0, result.metrics);
                 },
                 [&](const UpdatePath& path) { handle(path); },
                 [&](const Progress& progress) {
                   seat.busy_for = progress.paused ? std::nullopt : std::optional(Millis(0));
                 },
                 [&](const StopCall&) {
                   // Another thread may ask just as its call ends, which must not end the next.
                   halting_ |= seat.phase == Phase::kMember && ledger_.training() &&
                               seat.call == ledger_.current();
                 },
                 [&](const StopJob& request) { stop(request.cause); },
                 [&](const WantMonitor&) { start_monitor(); },
                 [&](const Leave&) { seat.leaving = "signal"; },
                 [&](const Finished& finished) { finish_script(worker, finished.led); },
                 [](const auto& /*for the host*/) {},
             },
             message);
}

void Coordinator::handle(WorkerId worker, const Enter& entry) {
  Seat& seat = roster_.at(worker);
  // It was with a coordinator that got further before it was cut off.
  const bool early = entry.call > ledger_.current();
  seat.busy_for.reset();
  seat.early = early ? std::optional(entry) : std::nullopt;
  if (early) return;
  const bool opens = entry.call == ledger_.current() && !ledger_.open();
  const Ledger::Verdict verdict = ledger_.enter(entry, resuming_);
  for (const std::string& warning : verdict.warnings) warn(warning);
  if (verdict.mismatch) {
    disagree(worker, *verdict.mismatch);
    return;
  }
  if (!accept_stages(worker, entry)) return;
  if (opens) first_state_shared_ = !ledger_.starts_job();
  if (opens || resuming_) effects_.emplace_back(Note{ledger_.manifest()});
  seat.call = entry.call;
  seat.reached = entry.reached;
  seat.device = entry.device;
  if (seat.phase == Phase::kMember) {
    send(worker, Admit{.threads = ledger_.manifest().threads});
  } else {
    seat.phase = Phase::kWaiting;
  }
}

void Coordinator::disagree(WorkerId worker, const std::string& mismatch) {
  if (roster_.at(worker).joined) {
    fail(fmt::format("worker {} does not agree with the job: {}.", worker, mismatch));
  } else {
    refuse(worker, mismatch);
  }
}

void Coordinator::handle(WorkerId worker, const Arrive& arrival) {
  resuming_ = false;
  roster_.join(worker);
  Seat& seat = roster_.at(worker);
  seat.request = arrival.request;
  seat.offer = arrival.offer;
  if (const auto& latest = arrival.last_step) {
    seat.step_time = moving_average(seat.step_time.value_or(*latest), *latest);
  }
  seat.busy_for.reset();
  if (yet_to_arrive_ > 0) --yet_to_arrive_;
}

void Coordinator::handle(WorkerId worker, const Computed& computed) {
  if (!round_) return;  // The pass begins again.
  round_->receive(worker, computed);
  roster_.at(worker).busy_for = Millis(0);
  if (pass_.purpose != Purpose::kGradient || is_split()) return;
  for (const EngineReport& report : computed.reports) {
    if (report.weight > 0) balancer_.measure(worker, report.took_s);
  }
}

void Coordinator::handle(const UpdatePath& path) {
  if (std::exchange(hindrance_, path.hindrance) == path.hindrance) return;
  json::object fields{{"path", path.hindrance.empty() ? "fused" : "general"}};
  if (!path.hindrance.empty()) fields["message"] = path.hindrance;
  effects_.emplace_back(Event{"update", std::move(fields)});
}

void Coordinator::exited(WorkerId worker, Exit exit) {
  if (concluded_ || !roster_.has(worker)) return;
  const bool clean = exit.signal == 0 && exit.code == 0;
  // A script may end by _exit(0), without a word.
  const Phase phase = roster_.at(worker).phase;
  if (phase != Phase::kExiting && phase != Phase::kMonitor && clean && !ledger_.open()) {
    finish_script(worker, true);
  }
  lose(worker, "died", describe(exit), exit.signal != 0);
  advance();
}

void Coordinator::saved() {
  --saves_running_;
  advance();
}

void Coordinator::tick(Millis elapsed) {
  if (concluded_) return;
  since_checkpoint_ += elapsed;
  if (round_) round_->tick(elapsed);
  const bool gathering = roster_.members().empty() && !roster_.in(Phase::kWaiting).empty();
  gathering_for_ = gathering ? gathering_for_ + elapsed : Millis(0);

  std::vector<std::tuple<WorkerId, std::string_view, std::string>> evicted;
  for (auto& [worker, seat] : roster_.seats()) {
    const Millis passed = roster_.hosts().at(seat.host).elapsed.value_or(elapsed);
    if (seat.pid != 0) seat.silent_for += passed;
    // One that waits for the others' engines is not stuck.
    if (seat.busy_for && (!round_ || round_->owes(worker))) *seat.busy_for += passed;
    if (settings_.rules.evict_after && seat.silent_for > *settings_.rules.evict_after) {
      evicted.emplace_back(worker, "frozen",
                           fmt::format("was silent for {} s (--evict-after) and was evicted",
                                       seconds(*settings_.rules.evict_after)));
    } else if (settings_.rules.step_timeout && seat.busy_for > settings_.rules.step_timeout) {
      evicted.emplace_back(worker, "stuck",
                           fmt::format("was stuck for {} s (--step-timeout) and was evicted",
                                       seconds(*settings_.rules.step_timeout)));
    }
  }
  for (auto& [id, host] : roster_.hosts()) {
    if (host.elapsed) host.elapsed = Millis(0);
  }
  for (const auto& [worker, cause, message] : evicted) {
    effects_.emplace_back(Kill{worker, true});
    lose(worker, cause, message, true);
    if (concluded_) return;
  }
  advance();
}

void Coordinator::stop(std::string cause) {
  if (stopping_ || concluded_) return;
  effects_.emplace_back(Event{"stopping", {{"message", cause}}});
  stopping_ = std::move(cause);
  advance();
}

void Coordinator::abort(Outcome outcome) {
  if (!std::exchange(concluded_, true)) effects_.emplace_back(Conclude{std::move(outcome)});
}

void Coordinator::fail(std::string message) {
  abort({Outcome::Kind::kFailed, std::move(message)});
}

void Coordinator::send(WorkerId worker, ToWorker message) {
  effects_.emplace_back(Send{{worker}, std::move(message)});
}

void Coordinator::warn(const std::string& message) {
  effects_.emplace_back(Event{"warning", {{"message", message}}});
}

json::object Coordinator::status() const {
  json::array workers;
  for (const auto& [worker, seat] : roster_.seats()) {
    if (seat.pid == 0 || seat.phase == Phase::kExiting || seat.phase == Phase::kMonitor) continue;
    workers.emplace_back(json::object{{"worker", worker},
                                      {"host", roster_.hosts().at(seat.host).name},
                                      {"pid", seat.pid},
                                      {"state", state_of(seat)},
                                      {"leader", roster_.leader() == worker},
                                      {"engines", seat.engines},
                                      {"device", seat.device},
                                      {"stage", seat.stage ? json::value(*seat.stage) : nullptr}});
    add_time_use(workers.back().as_object(), seat.step_time.value_or(TimeUse{}));
  }
  return {{"state", paused_ ? "paused" : "running"},
          {"step", cursor_.step},
          {"epoch", cursor_.epoch},
          {"loss", loss_},
          {"generation", roster_.generation()},
          {"target_workers", roster_.target()},
          {"workers", std::move(workers)}};
}

}  // namespace ripstop
