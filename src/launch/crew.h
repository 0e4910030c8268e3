#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/output.h"
#include "agent/process.h"
#include "launch/messages.h"
#include "net/channel.h"

namespace ripstop::launch {

struct CrewSettings {
  std::vector<std::string> command;
  bool tags = true;  ///< Whether each line of output begins with its rank.
  bool timestamps = false;
  std::filesystem::path logs;  ///< Gets rank.N/stdout and rank.N/stderr, unless it is empty.
};

/// The processes of one host's ranks.
///
/// It reaps every child of this process. When the last rank has ended, it kills all new ones that
/// are left, such as daemons that have left their rank's process group.
class Crew {
 public:
  /// Gets Output, Raised and Exited.
  using Report = std::function<void(const ToServer&)>;

  Crew(EventLoop& loop, CrewSettings settings, Report report);

  /// `variables` are "NAME=value".
  void start(WorkerId worker, std::uint32_t rank, const std::vector<std::string>& variables);
  void signal(WorkerId worker, int number);
  void signal_all(int number);
  void rerank(WorkerId worker, std::uint32_t rank);
  [[nodiscard]] bool empty() const { return members_.empty(); }

 private:
  struct Member {
    Plumbing plumbing;
    int pid = 0;
    std::uint32_t rank = 0;
    std::filesystem::path error_log;
    std::optional<OutputPump> output;
    std::optional<OutputPump> errors;
    std::optional<Channel> tracebacks;
    EventLoop::Watch listening;
  };

  void spawn(WorkerId worker, Member& member, const std::vector<std::string>& variables);
  void show(const Member& member, std::string_view lines, bool is_error_stream) const;
  void read_traceback(WorkerId worker);
  void reap();

  EventLoop& loop_;
  CrewSettings settings_;
  Report report_;
  std::set<int> elders_;  ///< Children from before, such as the `tee` of `> >(tee log)`.
  std::map<WorkerId, Member> members_;
  EventLoop::Watch reaping_;
};

/// `lines` with `tag` before each. A carriage return begins a line too, as in a progress bar.
std::string tagged(std::string_view lines, std::string_view tag);

}  // namespace ripstop::launch
