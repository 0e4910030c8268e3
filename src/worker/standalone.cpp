// A job without an agent: the server runs on a thread of the worker's own process.
#include <unistd.h>

#include <thread>

#include "coordinator/server.h"
#include "ripstop/worker.h"
#include "worker/socket_link.h"

namespace ripstop {
namespace {

constexpr WorkerId kOnlyWorker = 1;

class ServerThread {
 public:
  ServerThread(const std::filesystem::path& directory, Worker::EventHandler on_event, Fd socket)
      : socket_(std::move(socket)) {
    if (!on_event) on_event = [](std::string_view /*line*/) {};
    server_.emplace(loop_,
                    RunSettings{.directory = directory, .evict_after = {}, .standalone = true},
                    Server::Hooks{.spawn = [this](WorkerId worker) { spawn(worker); },
                                  .kill = [](WorkerId /*worker*/, bool /*at_once*/) {},
                                  .event = std::move(on_event),
                                  .concluded =
                                      [this](const Outcome& outcome) {
                                        outcome_ = outcome;
                                        loop_.stop();
                                      }});
    thread_ = std::thread([this] { run(); });
  }

  ~ServerThread() {
    if (!thread_.joinable()) return;
    loop_.post(
        [this] { server_.value().abort({Outcome::Kind::kStopped, "the worker was closed"}); });
    thread_.join();
  }

  /// Tells the server that the worker has said its last word, and waits for it to conclude.
  Outcome wait() {
    loop_.post([this] { server_.value().exited(kOnlyWorker, 0, 0); });
    if (thread_.joinable()) thread_.join();
    return outcome_;
  }

 private:
  void spawn(WorkerId worker) {
    if (worker == kOnlyWorker) {
      server_.value().attach(worker, std::move(socket_), ::getpid());
    } else {
      server_.value().abort({Outcome::Kind::kStopped, "the only worker has left"});
    }
  }

  void run() {
    try {
      loop_.run();
    } catch (const std::exception& error) {
      outcome_ = {Outcome::Kind::kFailed, error.what()};
      server_.value().dismiss_all(outcome_);
    }
    // Frees the run folder, and wakes the worker if it waits.
    server_.reset();
    socket_ = {};
  }

  Fd socket_;
  EventLoop loop_;
  std::optional<Server> server_;
  Outcome outcome_;
  std::thread thread_;
};

class StandaloneLink : public SocketLink {
 public:
  StandaloneLink(Fd socket, std::unique_ptr<ServerThread> server)
      : SocketLink(std::move(socket)), server_(std::move(server)) {}

  std::optional<Outcome> close() override { return server_->wait(); }

 private:
  std::unique_ptr<ServerThread> server_;
};

}  // namespace

std::unique_ptr<Worker> Worker::standalone(const std::filesystem::path& directory,
                                           EventHandler on_event) {
  auto [ours, theirs] = socket_pair();
  auto server = std::make_unique<ServerThread>(directory, std::move(on_event), std::move(theirs));
  return std::make_unique<Worker>(
      std::make_unique<StandaloneLink>(std::move(ours), std::move(server)));
}

}  // namespace ripstop
