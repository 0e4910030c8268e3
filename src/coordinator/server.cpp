#include "coordinator/server.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>

#include <fmt/format.h>

#include "base/overloaded.h"
#include "checkpoint/background_writer.h"
#include "coordinator/control.h"
#include "coordinator/coordinator.h"
#include "coordinator/event_log.h"
#include "coordinator/switchboard.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Millis kTick{50};
constexpr std::uint32_t kEventsVersion = 1;

void check_workers(std::uint32_t workers) {
  if (workers == 0 || workers > kMaxWorkers) {
    throw UsageError(fmt::format("the number of workers must be from 1 to {}, but is {}.",
                                 kMaxWorkers, workers));
  }
}

/// What the coordinator starts from: the checkpoint if there is one, under this run's settings.
Manifest starting_point(const RunSettings& settings, const CheckpointStore::Recovery& recovery) {
  check_workers(settings.workers);
  Manifest manifest = recovery.manifest.value_or(Manifest{.seed = settings.seed.value_or(0)});
  if (settings.seed && *settings.seed != manifest.seed) {
    throw MismatchError(fmt::format(
        "cannot resume {0}: it was trained with seed={1} and --seed asks for {2}.\nUse --seed {1}, "
        "or give a new --dir.",
        settings.directory.string(), manifest.seed, *settings.seed));
  }
  manifest.threads = settings.threads.value_or(manifest.threads);
  manifest.number = recovery.last_number;
  return manifest;
}

std::string host_name() {
  utsname system{};
  return ::uname(&system) == 0 ? std::data(system.nodename) : "";
}

std::string_view event_name(Outcome::Kind kind) {
  if (kind == Outcome::Kind::kFinished) return "done";
  return kind == Outcome::Kind::kStopped ? "stop" : "fail";
}

}  // namespace

class Server::Impl {
 public:
  Impl(EventLoop& loop, RunSettings settings, Hooks hooks)
      : loop_(loop),
        settings_(std::move(settings)),
        hooks_(std::move(hooks)),
        // The script may change its working directory under a server in its own process.
        directory_(std::filesystem::absolute(settings_.directory)),
        lock_(lock_run_folder(settings_.directory)),
        store_(disk_, directory_ / "checkpoints", settings_.keep_checkpoints),
        recovery_(store_.recover()),
        start_(starting_point(settings_, recovery_)),
        log_(directory_),
        writer_(disk_, store_),
        switchboard_(
            loop, [this](WorkerId worker, const auto& message) { receive(worker, message); },
            [this](CheckpointNumber number) { return writer_.open(number); }),
        coordinator_(settings_, start_),
        ticker_(loop.every(kTick, [this] { tick(); })) {
    loop_.post([this] { begin(); });
  }

  [[nodiscard]] std::uint64_t seed() const { return start_.seed; }
  Switchboard& switchboard() { return switchboard_; }

  /// Gives the coordinator an input, and carries out what it decides.
  template <class Input>
  void tell(Input input) {
    input(coordinator_);
    if (std::exchange(applying_, true)) return;  // A hook has called back.
    for (Effects effects; !(effects = coordinator_.take_effects()).empty();) {
      for (const Effect& effect : effects) apply(effect);
    }
    applying_ = false;
  }

 private:
  void begin() {
    const std::optional<LastEvents> before = read_last_events(directory_);
    log("start", {{"version", kEventsVersion},
                  {"pid", ::getpid()},
                  {"workers", settings_.workers},
                  {"seed", start_.seed}});
    for (const std::string& damage : recovery_.damage) {
      warn(damage + ". Falling back to the checkpoint before; this one is kept as *.damaged.");
    }
    if (recovery_.manifest) {
      checkpoint_step_ = start_.step();
      log("resume", {{"step", start_.step()}});
    }
    if (before && before->next_step > start_.step()) {
      log("rollback", {{"step", start_.step()}, {"from_step", before->next_step}});
    }
    try {
      control_.emplace(loop_, directory_, [this](const auto& request) { return answer(request); });
    } catch (const Error& error) {
      warn(fmt::format("{}. `ripstop status`, `scale` and `stop` cannot reach this job.",
                       error.what()));
    }
    tell([](Coordinator& /*its first effects*/) {});
  }

  void tick() {
    // Time in which this process was itself suspended or blocked is not held against a worker.
    const auto elapsed = std::chrono::floor<Millis>(Clock::now() - last_tick_);
    last_tick_ += elapsed;
    tell([&](Coordinator& coordinator) { coordinator.tick(std::min(elapsed, 4 * kTick)); });
  }

  void receive(WorkerId worker, const ToCoordinator& message) {
    const auto* model = std::get_if<Export>(&message);
    if (model == nullptr) {
      tell([&](Coordinator& coordinator) { coordinator.receive(worker, message); });
    } else if (!concluded_) {
      const std::string name = model->name + ".safetensors";
      writer_.save_as(directory_ / name, switchboard_.buffer(model->buffer),
                      later([this, name](const std::optional<std::string>& error) {
                        export_errors_[name] = error;
                        if (error) warn(*error);
                      }));
    }
  }

  std::string answer(const ControlRequest& request) {
    if (const auto* scale = std::get_if<AskScale>(&request)) {
      check_workers(scale->workers);
      if (settings_.standalone) {
        throw UsageError(
            "this job was started by plain python, so it has one worker.\nStop it, and go on with "
            "`ripstop run -n N --dir DIR`.");
      }
      tell([&](Coordinator& coordinator) { coordinator.scale(scale->workers); });
    } else if (std::holds_alternative<AskStop>(request)) {
      tell([](Coordinator& coordinator) { coordinator.stop("stopped by `ripstop stop`"); });
    }
    json::object status = coordinator_.status();
    for (json::value& worker : status["workers"].as_array())
      worker.as_object()["host"] = host_name();
    status["checkpoint_step"] = checkpoint_step_ ? json::value(*checkpoint_step_) : json::value();
    return to_text(status);
  }

  void apply(const Effect& effect) {
    std::visit(Overloaded{
                   [&](const Send& send) { switchboard_.send(send.worker, send.message); },
                   [&](const Spawn& spawn) { hooks_.spawn(spawn.worker); },
                   [&](const Kill& kill) { hooks_.kill(kill.worker, kill.at_once); },
                   [&](const Save& checkpoint) { save(checkpoint); },
                   [&](const Sweep&) { switchboard_.sweep(); },
                   [&](const Event& event) { log(event.name, event.fields); },
                   [&](const Conclude& end) { conclude(end.outcome); },
               },
               effect);
  }

  /// Moves a callback from the writer's thread to the loop's.
  BackgroundWriter::Done later(BackgroundWriter::Done callback) {
    return [this, callback = std::move(callback)](std::optional<std::string> error) {
      loop_.post([callback, error = std::move(error)] { callback(error); });
    };
  }

  void save(const Save& checkpoint) {
    const Manifest& manifest = checkpoint.manifest;
    newest_ = {manifest.number, manifest.step(), manifest.holds_state()};
    writer_.save(manifest, switchboard_.buffer(checkpoint.content),
                 later([this, saved = *newest_](const std::optional<std::string>& error) {
                   if (error) {
                     warn(
                         fmt::format("the checkpoint of step {} is not saved: {}. Make room or "
                                     "repair the disk; the next checkpoint tries again.",
                                     saved.step, *error));
                   } else {
                     note_saved(saved);
                   }
                   tell([](Coordinator& coordinator) { coordinator.saved(); });
                 }));
  }

  struct Checkpoint {
    CheckpointNumber number;
    std::uint64_t step;
    bool holds_state;
  };

  void note_saved(const Checkpoint& saved) {
    if (newest_ && newest_->number == saved.number) newest_.reset();
    checkpoint_step_ = saved.step;
    if (!saved.holds_state) return;
    const auto path = store_.manifest_path(saved.number).lexically_relative(directory_);
    log("checkpoint", {{"step", saved.step}, {"path", path.string()}});
  }

  void conclude(Outcome outcome) {
    concluded_ = true;
    std::optional<std::string> error = writer_.flush();
    // Behind the callbacks that the writer has posted by now.
    loop_.post([this, outcome = std::move(outcome), error]() mutable {
      if (newest_ && !error) note_saved(Checkpoint(*newest_));
      for (const auto& [name, export_error] : export_errors_) {
        if (!error) error = export_error;
      }
      if (error) {
        const std::string earlier = outcome.message.empty() ? "" : outcome.message + "\n";
        outcome = {Outcome::Kind::kFailed, earlier + *error + ". Make room or repair the disk."};
      }
      if (outcome.kind != Outcome::Kind::kFinished && checkpoint_step_) {
        outcome.message += fmt::format(
            "\nThe state before step {} is saved. To go on from there, use `ripstop run --dir {}`.",
            *checkpoint_step_, settings_.directory.string());
      }
      log(event_name(outcome.kind), {{"message", outcome.message}});
      switchboard_.send_to_all(Dismiss{outcome});
      hooks_.concluded(outcome);
    });
  }

  void log(std::string_view event, const json::object& fields) {
    const bool troubled = log_.trouble().has_value();
    hooks_.event(log_.append(event, fields));
    if (const auto trouble = log_.trouble(); trouble && !troubled) {
      warn(*trouble + ". Events are kept in memory until there is room.");
    }
  }

  void warn(const std::string& message) { log("warning", {{"message", message}}); }

  EventLoop& loop_;
  RunSettings settings_;
  Hooks hooks_;
  std::filesystem::path directory_;
  std::optional<ControlListener> control_;  // Outlives the lock: `stop` returns when it closes.
  Fd lock_;
  FileSystem disk_;
  CheckpointStore store_;
  CheckpointStore::Recovery recovery_;
  Manifest start_;
  EventLog log_;
  BackgroundWriter writer_;
  Switchboard switchboard_;
  Coordinator coordinator_;
  EventLoop::Watch ticker_;

  Clock::time_point last_tick_ = Clock::now();
  std::optional<Checkpoint> newest_;  // Until it is known to be on disk.
  std::optional<std::uint64_t> checkpoint_step_;
  std::map<std::string, std::optional<std::string>> export_errors_;
  bool applying_ = false;
  bool concluded_ = false;
};

Server::Server(EventLoop& loop, const RunSettings& settings, Hooks hooks)
    : impl_(std::make_unique<Impl>(loop, settings, std::move(hooks))) {}

Server::~Server() = default;

std::uint64_t Server::seed() const {
  return impl_->seed();
}

void Server::attach(WorkerId worker, Fd socket, int pid) {
  impl_->switchboard().attach(worker, std::move(socket));
  impl_->tell([&](Coordinator& coordinator) { coordinator.started(worker, pid); });
}

void Server::exited(WorkerId worker, int signal, int code) {
  impl_->switchboard().detach(worker);
  impl_->tell([&](Coordinator& coordinator) { coordinator.exited(worker, {signal, code}); });
}

void Server::stop(const std::string& cause) {
  impl_->tell([&](Coordinator& coordinator) { coordinator.stop(cause); });
}

void Server::dismiss_all(const Outcome& outcome) {
  impl_->switchboard().send_to_all(Dismiss{outcome});
}

void Server::abort(const Outcome& outcome) {
  impl_->tell([&](Coordinator& coordinator) { coordinator.abort(outcome); });
}

}  // namespace ripstop
