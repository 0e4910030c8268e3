#include "cluster/host.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/hash.h"
#include "cluster/event_log.h"
#include "cluster/host_impl.h"
#include "net/wire.h"

namespace ripstop {
namespace {

constexpr Millis kTick{50};

void check_workers(std::uint32_t workers) {
  if (workers == 0 || workers > kMaxWorkers) {
    throw UsageError(fmt::format("the number of workers must be from 1 to {}, but is {}.",
                                 kMaxWorkers, workers));
  }
}

std::string_view event_name(Outcome::Kind kind) {
  if (kind == Outcome::Kind::kFinished) return "done";
  return kind == Outcome::Kind::kStopped ? "stop" : "fail";
}

}  // namespace

void check_settings(const RunSettings& settings) {
  check_workers(settings.workers);
  const NetworkSettings& network = settings.network;
  if (network.wanted() && network.token.empty()) {
    throw UsageError(fmt::format(
        "{} needs the job's secret in RIPSTOP_TOKEN, the same on every host.\nMake one with: "
        "export RIPSTOP_TOKEN=$(openssl rand -hex 32)",
        network.listen.empty() ? "--join" : "--listen"));
  }
  if (!network.wanted() && settings.rules.min_workers > settings.workers) {
    throw UsageError(fmt::format("--min-workers is {}, so a job with {} would never begin.",
                                 settings.rules.min_workers, settings.workers));
  }
}

Host::Impl::Impl(EventLoop& loop, RunSettings settings, Hooks hooks)
    : loop_(loop),
      settings_(std::move(settings)),
      hooks_(std::move(hooks)),
      card_{random_id(), settings_.network.name.empty() ? machine_name() : settings_.network.name},
      archive_(loop, settings_, [this](const Event& event) { note(event); }),
      switchboard_(
          loop, [this](WorkerId worker, const auto& message) { hear(worker, message); },
          [this](CheckpointNumber number) { return archive_.open(number); }),
      ticker_(loop.every(kTick, [this] { tick(); })),
      next_(loop.soon([this] { begin(); })) {
  if (settings_.network.wanted()) prepare_network();
  if (!search_) prepare_job();
}

void Host::Impl::begin() {
  if (concluding_) return;
  if (opening_) stand();
  reconsider();
  open_control();
}

void Host::Impl::open_control() {
  try {
    control_.emplace(loop_, archive_.directory(),
                     [this](const auto& request, const auto& reply) { answer(request, reply); });
  } catch (const Error& error) {
    // Two hosts on one machine may share a folder. Then the socket falls to this one in time.
    if (credentials_) return;
    warn(fmt::format("{}. `ripstop status`, `scale` and `stop` cannot reach this job.",
                     error.what()));
  }
}

void Host::Impl::tick() {
  // Time in which this process was itself suspended or blocked is not held against a worker.
  const auto passed = std::chrono::floor<Millis>(Clock::now() - last_tick_);
  last_tick_ += passed;
  const Millis elapsed = std::min(passed, 4 * kTick);
  if (chair_) chair_->tick(elapsed);
  if (outcome_ && (!chair_ || chair_->alone())) {
    hooks_.concluded(std::exchange(outcome_, std::nullopt).value());
  }
  if (concluding_ || !credentials_) return;

  archive_.tick();
  if (port_) port_->tick();
  if (!control_) open_control();
  if (uplink_ && uplink_->peer.silence() > replica_.charter.patience()) {
    lose_chair(fmt::format("{} is silent", uplink_->peer.label()));
  } else if (uplink_) {
    uplink_->peer.send(wire::encode(ToChair(Pulse{elapsed, admitted_ ? replica_.changes : 0})));
  }
  watch_exchange();
  if (search_ && search_->survey) search_->survey->tick();
  reconsider();
}

void Host::Impl::attach(WorkerId worker, Fd socket, int pid) {
  switchboard_.attach(worker, std::move(socket));
  if (!concluding_ && crew_.started(worker, pid)) {
    tell_chair(Started{worker, pid});
  } else {
    hooks_.kill(worker, true);
  }
}

void Host::Impl::exited(WorkerId worker, Exit exit) {
  switchboard_.detach(worker);
  crew_.forget(worker);
  tell_chair(Exited{worker, exit});
}

void Host::Impl::leave(const std::string& cause) {
  if (leaving_) return;
  leaving_ = cause;
  asked_to_end_ = Clock::now();
  tell_chair(Retire{cause});
}

void Host::Impl::abort(const Outcome& outcome) {
  if (concluding_) return;
  if (chair_ && chair_->leads() && chair_->alone()) {
    chair_->abort(outcome);
    return;
  }
  next_ = loop_.soon([this, outcome] {
    if (concluding_) return;
    chair_.reset();
    conclude(outcome, JobFate::kUnknown);
  });
}

void Host::Impl::answer(const ControlRequest& request, const ControlListener::Reply& reply) {
  if (const auto* scale = std::get_if<AskScale>(&request)) {
    check_workers(scale->workers);
    if (settings_.standalone) {
      throw UsageError(
          "this job was started by plain python, so it has one worker.\nStop it, and go on with "
          "`ripstop run -n N --dir DIR`.");
    }
    settings_.workers = scale->workers;
    tell_chair(Scale{scale->workers});
  } else if (std::holds_alternative<AskStop>(request) && !stopping_) {
    stopping_ = "stopped by `ripstop stop`";
    asked_to_end_ = Clock::now();
    tell_chair(StopJob{*stopping_});
  } else if (std::holds_alternative<AskOverrule>(request)) {
    if (!search_ || replica_.charter.launch == 0) {
      throw UsageError("this host is not cut off from its job, so there is nothing to overrule.");
    }
    if (search_->benched) throw UsageError(why_paused() + ". The job goes on without it.");
    search_->overruled = true;
  }
  inquiries_.push_back(reply);
  if (admitted_) {
    tell_chair(Inquire{});
  } else {
    reply_while_seeking();
  }
}

void Host::Impl::reply_with(json::object status) {
  if (inquiries_.empty()) return;
  const std::optional<std::uint64_t> step = archive_.saved_step();
  status["checkpoint_step"] = step ? json::value(*step) : json::value();
  const ControlListener::Reply reply = std::move(inquiries_.front());
  inquiries_.pop_front();
  reply(to_text(status));
}

void Host::Impl::reply_while_seeking() {
  while (!inquiries_.empty()) {
    const LastEvents last = read_last_events(archive_.directory()).value_or(LastEvents{});
    reply_with({{"state", search_ ? "paused" : "running"},
                {"step", replica_.next_step},
                {"epoch", last.epoch},
                {"loss", last.loss},
                {"target_workers", settings_.workers},
                {"workers", json::array{}},
                {"hosts", json::array{}},
                {"message", search_ ? why_paused() : ""}});
  }
}

std::string Host::Impl::scratch() const {
  return fmt::format("scratch-{:x}", replica_.charter.launch);
}

void Host::Impl::note(const Event& event) {
  json::object fields = event.fields;
  if (credentials_) fields[kLocalEventKey] = card_.name;
  const std::string line = event_line(time_after(0), event.name, fields);
  hooks_.event(line, archive_.writes());
  archive_.append(line);
}

void Host::Impl::conclude(const Outcome& outcome, JobFate fate) {
  if (std::exchange(concluding_, true)) return;
  admitted_ = false;
  uplink_.reset();
  search_.reset();
  exchange_survey_.reset();
  reply_while_seeking();
  // A chair's hooks are on the stack, and its last words have yet to go out.
  next_ = loop_.soon([this, outcome, fate] {
    port_.reset();
    archive_.close(fate == JobFate::kOver, [this, outcome, fate](const auto& error) {
      std::error_code ignored;
      if (fate == JobFate::kOver) {
        std::filesystem::remove_all(archive_.directory() / scratch(), ignored);
      }
      report(outcome, fate, error);
    });
  });
}

void Host::Impl::report(Outcome outcome, JobFate fate, const std::optional<std::string>& error) {
  if (error) {
    const std::string earlier = outcome.message.empty() ? "" : outcome.message + "\n";
    outcome = {Outcome::Kind::kFailed, earlier + *error + ". Make room or repair the disk."};
  }
  const std::optional<std::uint64_t> step = archive_.saved_step();
  if (outcome.kind != Outcome::Kind::kFinished && step && fate != JobFate::kGoesOn) {
    outcome.message += fmt::format(
        "\nThe state before step {} is saved. To go on from there, use `ripstop run --dir {}`.",
        *step, settings_.directory.string());
  }
  Event last{std::string(event_name(outcome.kind)), {{"message", outcome.message}}};
  if (credentials_ && fate != JobFate::kOver) last.fields["host_only"] = true;
  note(last);
  archive_.release();
  dismiss_all(outcome);
  outcome_ = std::move(outcome);
  tick();
}

Host::Host(EventLoop& loop, const RunSettings& settings, Hooks hooks) {
  check_settings(settings);
  impl_ = std::make_unique<Impl>(loop, settings, std::move(hooks));
}

Host::~Host() = default;

std::uint64_t Host::seed() const {
  return impl_->seed();
}

void Host::attach(WorkerId worker, Fd socket, int pid) {
  impl_->attach(worker, std::move(socket), pid);
}

void Host::exited(WorkerId worker, int signal, int code) {
  impl_->exited(worker, {signal, code});
}

void Host::leave(const std::string& cause) {
  impl_->leave(cause);
}

void Host::abort(const Outcome& outcome) {
  impl_->abort(outcome);
}

void Host::dismiss_all(const Outcome& outcome) {
  impl_->dismiss_all(outcome);
}

}  // namespace ripstop
