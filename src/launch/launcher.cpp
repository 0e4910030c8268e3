#include "launch/launcher.h"

#include <csignal>
#include <memory>
#include <vector>

#include <fmt/format.h>

#include "launch/console.h"
#include "launch/server.h"

namespace ripstop::launch {
namespace {

/// At the job's end, for the nodes to hear of it.
constexpr Millis kFarewell{5'000};

class Launcher {
 public:
  Launcher(const LaunchSettings& settings, const Fleet& fleet)
      : settings_(settings), fleet_(fleet), credentials_(machine_name(), settings.token) {
    if (!settings.listen.empty()) listen();
    if (settings.node) {
      node_.emplace(loop_, credentials_, settings.token, supervisors_address(), *settings.node,
                    settings.policy, server_.has_value());
    }
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
      if (signal == SIGHUP && is_ignored(signal)) continue;  // Under nohup.
      watches_.push_back(loop_.on_signals({signal}, [this](int number) { interrupt(number); }));
    }
    // Ticks count as their period, so time in which this process was suspended does not.
    watches_.push_back(loop_.every(kTick, [this] { tick(); }));
    watches_.push_back(loop_.soon([this] { muster(); }));
  }

  int run() {
    loop_.run();
    return (supervisor_ ? supervisor_->status() : node_->status()).value();
  }

 private:
  void listen() {
    const Address address = listening_address(settings_.listen);
    try {
      server_.emplace(loop_, credentials_, address,
                      Server::Hooks{.receive = std::bind_front(&Launcher::receive, this),
                                    .lost = std::bind_front(&Launcher::lose, this)});
    } catch (const UsageError& error) {
      if (!settings_.join.empty()) return;
      const std::string_view text = error.what();
      throw UsageError(fmt::format("{}\nChoose another --master-addr or --master-port.",
                                   text.substr(0, text.find('\n'))));
    }
    supervisor_ = Supervisor::create(settings_.policy,
                                     {.send = std::bind_front(&Server::send, &*server_),
                                      .hang_up = std::bind_front(&Server::hang_up, &*server_),
                                      .say = say});
  }

  [[nodiscard]] Address supervisors_address() const {
    if (!server_) return resolve(settings_.join, "the first launcher").front();
    const Address own = server_->address();
    return own.is_wildcard() ? Address{"127.0.0.1", own.port} : own;
  }

  void receive(LinkId link, const ToServer& message) {
    if (const auto* output = std::get_if<Output>(&message)) show(*output);
    supervisor_->receive(link, message);
  }

  void lose(LinkId link) {
    supervisor_->lose(link);
    stop_if_done();
  }

  void interrupt(int signal) {
    if (supervisor_) {
      supervisor_->interrupt(signal);
    } else {
      node_->interrupt(signal);
    }
  }

  void muster() {
    if (!fleet_ || supervisor_->status()) return;
    try {
      supervisor_->offer(fleet_(server_->address().port));
    } catch (const Error& error) {
      supervisor_->fail(error.what());
    }
  }

  void tick() {
    muster();
    if (node_) node_->tick(kTick);
    if (supervisor_) supervisor_->tick(kTick);
    if (supervisor_ && supervisor_->status()) since_end_ += kTick;
    stop_if_done();
  }

  void stop_if_done() {
    const bool done =
        supervisor_ ? supervisor_->status() && (!supervisor_->has_nodes() || since_end_ > kFarewell)
                    : node_->status().has_value();
    if (done) loop_.stop();
  }

  const LaunchSettings& settings_;
  const Fleet& fleet_;
  EventLoop loop_;
  Credentials credentials_;
  std::optional<Server> server_;
  std::unique_ptr<Supervisor> supervisor_;
  std::optional<Node> node_;
  std::vector<EventLoop::Watch> watches_;
  Millis since_end_{0};
};

}  // namespace

int run_launcher(const LaunchSettings& settings, const Fleet& fleet) {
  raise_descriptor_limit();
  return Launcher(settings, fleet).run();
}

}  // namespace ripstop::launch
