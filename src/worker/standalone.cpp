// A job without an agent: the host runs on a thread of the worker's own process.
#include <unistd.h>

#include <thread>

#include "cluster/host.h"
#include "ripstop/worker.h"
#include "worker/socket_link.h"

namespace ripstop {
namespace {

class HostThread {
 public:
  HostThread(RunSettings settings, Worker::EventHandler on_event, Fd socket)
      : socket_(std::move(socket)) {
    if (!on_event) on_event = [](std::string_view /*line*/, bool /*recorded*/) {};
    settings.workers = 1;
    settings.standalone = true;
    host_.emplace(loop_, settings,
                  Host::Hooks{.spawn = [this](WorkerId worker) { spawn(worker); },
                              .kill = [](WorkerId /*worker*/, bool /*at_once*/) {},
                              .event = std::move(on_event),
                              .concluded =
                                  [this](const Outcome& outcome) {
                                    outcome_ = outcome;
                                    loop_.stop();
                                  }});
    thread_ = std::thread([this] { run(); });
  }

  ~HostThread() {
    if (!thread_.joinable()) return;
    loop_.post([this] { host_.value().abort({Outcome::Kind::kStopped, "the worker was closed"}); });
    thread_.join();
  }

  /// Tells the host that the worker has said its last word, and waits for it to conclude.
  Outcome wait() {
    loop_.post([this] { host_.value().exited(worker_, 0, 0); });
    if (thread_.joinable()) thread_.join();
    return outcome_;
  }

 private:
  void spawn(WorkerId worker) {
    if (worker_ == 0) {
      worker_ = worker;
      host_.value().attach(worker, std::move(socket_), ::getpid());
    } else {
      host_.value().abort({Outcome::Kind::kStopped, "the only worker has left"});
    }
  }

  void run() {
    try {
      loop_.run();
    } catch (const std::exception& error) {
      outcome_ = {Outcome::Kind::kFailed, error.what()};
      host_.value().dismiss_all(outcome_);
    }
    // Frees the run folder, and wakes the worker if it waits.
    host_.reset();
    socket_ = {};
  }

  Fd socket_;
  EventLoop loop_;
  std::optional<Host> host_;
  WorkerId worker_ = 0;
  Outcome outcome_;
  std::thread thread_;
};

class StandaloneLink : public SocketLink {
 public:
  StandaloneLink(Fd socket, std::unique_ptr<HostThread> host)
      : SocketLink(std::move(socket), StopJob{"stopped, since its only worker leaves"}),
        host_(std::move(host)) {}

  std::optional<Outcome> close() override { return host_->wait(); }

 private:
  std::unique_ptr<HostThread> host_;
};

}  // namespace

std::unique_ptr<Worker> Worker::standalone(const std::filesystem::path& directory,
                                           EventHandler on_event) {
  return standalone(RunSettings{.directory = directory, .rules = {.evict_after = {}}},
                    std::move(on_event));
}

std::unique_ptr<Worker> Worker::standalone(const RunSettings& settings, EventHandler on_event) {
  auto [ours, theirs] = socket_pair();
  auto host = std::make_unique<HostThread>(settings, std::move(on_event), std::move(theirs));
  return std::make_unique<Worker>(
      std::make_unique<StandaloneLink>(std::move(ours), std::move(host)));
}

}  // namespace ripstop
