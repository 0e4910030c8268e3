#include "agent/agent.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <set>

#include <fmt/format.h>

#include "agent/fork_server.h"
#include "agent/output.h"
#include "agent/process.h"
#include "base/file_system.h"
#include "cluster/host.h"
#include "net/secure_channel.h"
#include "worker/socket_link.h"

namespace ripstop {
namespace {

using Clock = std::chrono::steady_clock;

constexpr WorkerId kForkServer = 0;
/// For a dismissed worker to run its exit handlers.
constexpr std::chrono::seconds kGrace{5};
/// For killed processes to vanish. One in an uninterruptible sleep must not hold the agent.
constexpr std::chrono::seconds kPatience{15};
/// A fork server that has worked before and now takes this long is frozen.
constexpr std::chrono::seconds kForkTime{10};
constexpr int kForkServerTries = 3;

struct Child {
  Plumbing plumbing;
  int pid = 0;  // 0 while the fork server has not answered.
  std::optional<Clock::time_point> kill_at;
  std::optional<OutputPump> output;
  std::optional<OutputPump> errors;
};

class Agent {
 public:
  explicit Agent(const AgentOptions& options)
      : options_(options),
        logs_(options.settings.directory / "logs"),
        host_(loop_, options.settings,
              {.spawn = [this](WorkerId worker) { spawn(worker); },
               .kill = [this](WorkerId worker, bool at_once) { kill(worker, at_once); },
               .event = options.on_event,
               .concluded = [this](const Outcome& outcome) { conclude(outcome); }}) {
    make_directories(logs_);
    const auto stop = [this](int signal) { interrupt(signal); };
    watches_ = {loop_.on_signals({SIGINT, SIGTERM}, stop),
                loop_.on_signals({SIGCHLD}, [this](int /*signal*/) { reap(); }),
                loop_.every(Millis(100), [this] { enforce_deadlines(); })};
    // Not under nohup.
    if (!is_ignored(SIGHUP)) watches_.push_back(loop_.on_signals({SIGHUP}, stop));
  }

  AgentResult run() {
    loop_.run();
    return result_;
  }

 private:
  Child& add_child(WorkerId id) {
    Child& child = children_[id];
    const auto log =
        logs_ / (id == kForkServer ? "fork-server.log" : fmt::format("worker-{}.log", id));
    child.output.emplace(loop_, std::move(child.plumbing.output), log,
                         [this](std::string_view lines) { options_.on_output(lines, false); });
    child.errors.emplace(loop_, std::move(child.plumbing.errors), log,
                         [this](std::string_view lines) { options_.on_output(lines, true); });
    return child;
  }

  int execute(WorkerId id, const Child& child) {
    return spawn_process(
        options_.command,
        {fmt::format("{}={}", kLinkVariable, kProtocolVersion),
         fmt::format("RIPSTOP_WORKER={}", id),
         fmt::format("PYTHONHASHSEED={}", static_cast<std::uint32_t>(host_.seed()))},
        child.plumbing.child);
  }

  void spawn(WorkerId worker) {
    const Child& child = add_child(worker);
    if (!options_.forks) {
      adopt(worker, execute(worker, child));
    } else if (fork_channel_) {
      request_fork(*fork_channel_, worker, child.plumbing.child);
      if (forks_served_) children_.at(kForkServer).kill_at = Clock::now() + kForkTime;
    } else {
      start_fork_server();
    }
  }

  void adopt(WorkerId worker, int pid) {
    Child& child = children_.at(worker);
    child.pid = pid;
    child.plumbing.tie(pid);
    host_.attach(worker, std::move(child.plumbing.socket), pid);
    if (const auto early = unclaimed_.extract(pid)) ended(worker, early.mapped());
  }

  [[nodiscard]] std::vector<WorkerId> unborn() const {
    std::vector<WorkerId> workers;
    for (const auto& [id, child] : children_) {
      if (child.pid == 0) workers.push_back(id);
    }
    return workers;
  }

  void start_fork_server() {
    Child& child = add_child(kForkServer);
    child.pid = execute(kForkServer, child);
    child.plumbing.tie(child.pid);
    forks_served_ = false;
    Channel& channel = fork_channel_.emplace(std::move(child.plumbing.socket));
    fork_watch_ = loop_.when_readable(channel.fd(), [this] { read_forks(); });
    for (const WorkerId worker : unborn()) {
      request_fork(channel, worker, children_.at(worker).plumbing.child);
    }
  }

  void read_forks() {
    Channel& channel = fork_channel_.value();
    while (const std::optional<Forked> forked = poll_forked(channel)) {
      forks_served_ = true;
      fork_failures_ = 0;
      adopt(forked->worker, forked->pid);
      auto& deadline = children_.at(kForkServer).kill_at;
      deadline = unborn().empty() ? std::nullopt : std::optional(Clock::now() + kForkTime);
    }
    channel.flush();
    if (channel.closed()) fork_watch_.reset();
  }

  void fork_server_ended() {
    fork_watch_.reset();
    fork_channel_.reset();
    if (concluded_at_ || unborn().empty()) return;
    if (++fork_failures_ < kForkServerTries) {
      // The lost server may have handed out some of these descriptors already.
      for (const WorkerId worker : unborn()) {
        children_.erase(worker);
        add_child(worker);
      }
      start_fork_server();
    } else {
      host_.abort({Outcome::Kind::kFailed,
                   fmt::format("workers cannot be started. The cause is shown above, and in {}.",
                               (logs_ / "fork-server.log").string())});
    }
  }

  void kill(WorkerId worker, bool at_once) {
    const auto found = children_.find(worker);
    if (found == children_.end() || found->second.pid == 0) return;
    Child& child = found->second;
    if (at_once) ::killpg(child.pid, SIGKILL);
    if (!child.kill_at) child.kill_at = Clock::now() + kGrace;
  }

  void enforce_deadlines() {
    for (const auto& [id, child] : children_) {
      if (child.kill_at && *child.kill_at < Clock::now()) ::killpg(child.pid, SIGKILL);
    }
    if (concluded_at_ && Clock::now() > *concluded_at_ + kPatience) loop_.stop();
    stop_if_all_gone();
  }

  void reap() {
    int status = 0;
    for (int pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto child =
          std::ranges::find(children_, pid, [](const auto& item) { return item.second.pid; });
      if (child != children_.end()) {
        ended(child->first, status);
      } else if (!unborn().empty()) {
        unclaimed_[pid] = status;  // It may be a worker whose pid is still on its way.
      }
    }
    if (unborn().empty()) unclaimed_.clear();
    stop_if_all_gone();
  }

  void ended(WorkerId id, int status) {
    Child& child = children_.at(id);
    ::killpg(child.pid, SIGKILL);  // Its loaders, and whatever else it started.
    dying_groups_.insert(child.pid);
    child.output.value().drain();
    child.errors.value().drain();
    if (id == kForkServer) read_forks();
    children_.erase(id);
    if (id == kForkServer) {
      fork_server_ended();
    } else {
      host_.exited(id, WIFSIGNALED(status) ? WTERMSIG(status) : 0, WEXITSTATUS(status));
    }
  }

  void interrupt(int signal) {
    if (signal == SIGINT && result_.signal != 0) {
      host_.abort({Outcome::Kind::kStopped, "stopped at once by a second signal"});
      for (const auto& [id, child] : children_) kill(id, true);
      return;
    }
    result_.signal = signal;
    host_.leave(fmt::format("stopped by SIG{}", ::sigabbrev_np(signal)));
  }

  void conclude(const Outcome& outcome) {
    result_.outcome = outcome;
    concluded_at_ = Clock::now();
    for (const auto& [id, child] : children_) kill(id, id == kForkServer);
    stop_if_all_gone();
  }

  void stop_if_all_gone() {
    std::erase_if(dying_groups_, [](int group) { return ::killpg(group, 0) < 0; });
    if (concluded_at_ && children_.size() == unborn().size() && dying_groups_.empty()) loop_.stop();
  }

  const AgentOptions& options_;
  std::filesystem::path logs_;
  EventLoop loop_;
  Host host_;
  std::vector<EventLoop::Watch> watches_;
  std::map<WorkerId, Child> children_;
  std::map<int, int> unclaimed_;  // Wait statuses, by pid.
  std::set<int> dying_groups_;

  std::optional<Channel> fork_channel_;
  EventLoop::Watch fork_watch_;
  bool forks_served_ = false;
  int fork_failures_ = 0;

  std::optional<Clock::time_point> concluded_at_;
  AgentResult result_;
};

}  // namespace

AgentResult run_agent(const AgentOptions& options) {
  raise_descriptor_limit();
  // Forked workers, and the children of dead ones, fall to this process.
  check_system(::prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
  return Agent(options).run();
}

}  // namespace ripstop
