#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/output.h"
#include "agent/process.h"
#include "base/json.h"
#include "net/channel.h"
#include "net/event_loop.h"

namespace ripstop::federated {

/// Gives each plan a process of its own, forked from one that has PyTorch loaded. A process serves
/// its plan's rounds until another plan comes, or it is ended. None outlives the node.
///
/// It reaps all children of this process.
class PlanHost {
 public:
  struct Events {
    /// Each frame that the process sends.
    std::function<void(const json::object&)> said;
    /// As in "was killed by SIGSEGV". Not after `end`.
    std::function<void(const std::string& how)> died;
    OutputPump::Show output;
  };

  /// `command` starts the fork server.
  PlanHost(EventLoop& loop, std::vector<std::string> command, std::filesystem::path log,
           Events events);

  void order(const std::string& plan_hash, const json::object& order);
  void end();

 private:
  struct Process {
    Plumbing plumbing;
    int pid = 0;  // 0 while the fork server has not answered.
    std::optional<Channel> channel;
    std::optional<OutputPump> output;
    std::optional<OutputPump> errors;
    EventLoop::Watch readable;
    EventLoop::Watch writable;
  };

  std::unique_ptr<Process> prepare(void (PlanHost::*read)());
  void start_server();
  void flush();
  void read_server();
  void read_plan();
  void reap();
  void bury(std::unique_ptr<Process>& process);

  EventLoop& loop_;
  std::vector<std::string> command_;
  std::filesystem::path log_;
  Events events_;
  std::unique_ptr<Process> server_;
  std::unique_ptr<Process> plan_;
  std::string plan_hash_;
  std::uint32_t forks_ = 0;
  EventLoop::Watch children_;
};

}  // namespace ripstop::federated
