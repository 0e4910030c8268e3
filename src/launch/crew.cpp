#include "launch/crew.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <ctime>
#include <fstream>
#include <sstream>
#include <thread>

#include <fmt/format.h>

#include "base/file_system.h"
#include "ripstop/errors.h"

namespace ripstop::launch {
namespace {

std::set<int> children() {
  std::set<int> pids;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    std::string stat;
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    if (int parent = 0; fields >> state >> parent && parent == ::getpid()) {
      pids.insert(std::stoi(stat));
    }
  }
  return pids;
}

/// The children of each fall to this process in turn. One that cannot die is given up.
void kill_children_except(const std::set<int>& spared) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  while (std::chrono::steady_clock::now() < deadline) {
    std::set<int> strays = children();
    std::erase_if(strays, [&](int pid) { return spared.contains(pid); });
    if (strays.empty()) return;
    for (const int pid : strays) ::kill(pid, SIGKILL);
    std::this_thread::sleep_for(Millis(2));
    for (const int pid : strays) ::waitpid(pid, nullptr, WNOHANG);
  }
}

std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), "%F %T ", localtime_r(&now, &local))};
}

}  // namespace

std::string tagged(std::string_view lines, std::string_view tag) {
  std::string text;
  while (!lines.empty()) {
    std::size_t end = std::min(lines.find_first_of("\r\n"), lines.size() - 1);
    if (lines.substr(end).starts_with("\r\n")) ++end;
    if (lines.front() != '\r' || end > 0) text += tag;
    text += lines.substr(0, end + 1);
    lines.remove_prefix(end + 1);
  }
  return text;
}

Crew::Crew(EventLoop& loop, CrewSettings settings, Report report)
    : loop_(loop),
      settings_(std::move(settings)),
      report_(std::move(report)),
      elders_(children()),
      reaping_(loop.on_signals({SIGCHLD}, [this](int /*signal*/) { reap(); })) {
  check_system(::prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
}

void Crew::start(WorkerId worker, std::uint32_t rank, const std::vector<std::string>& variables) {
  try {
    Member& member = members_[worker];
    member.rank = rank;
    spawn(worker, member, variables);
  } catch (const Error& error) {
    members_.erase(worker);
    report_(Exited{.worker = worker, .problem = error.what()});
  }
}

void Crew::spawn(WorkerId worker, Member& member, const std::vector<std::string>& variables) {
  std::filesystem::path output_log;
  if (!settings_.logs.empty()) {
    const std::filesystem::path folder = settings_.logs / fmt::format("rank.{}", member.rank);
    make_directories(folder);
    output_log = folder / "stdout";
    member.error_log = folder / "stderr";
  }
  Plumbing& plumbing = member.plumbing;
  member.output.emplace(loop_, std::move(plumbing.output), output_log,
                        [this, &member](std::string_view lines) { show(member, lines, false); });
  member.errors.emplace(loop_, std::move(plumbing.errors), member.error_log,
                        [this, &member](std::string_view lines) { show(member, lines, true); });
  const int socket = member.tracebacks.emplace(std::move(plumbing.socket)).fd();
  member.listening = loop_.when_readable(socket, [this, worker] { read_traceback(worker); });
  member.pid = spawn_process(settings_.command, variables, plumbing.child);
  plumbing.tie(member.pid);
}

void Crew::signal(WorkerId worker, int number) {
  const auto found = members_.find(worker);
  if (found == members_.end()) return;
  const int pid = found->second.pid;
  if (number == SIGUSR1 || number == SIGUSR2) {
    ::kill(pid, number);  // These would end its loaders.
  } else {
    ::killpg(pid, number);
    ::killpg(pid, SIGCONT);  // A stopped process acts on nothing else.
  }
}

void Crew::signal_all(int number) {
  for (const auto& [worker, member] : members_) signal(worker, number);
}

void Crew::rerank(WorkerId worker, std::uint32_t rank) {
  if (const auto found = members_.find(worker); found != members_.end()) found->second.rank = rank;
}

void Crew::show(const Member& member, std::string_view lines, bool is_error_stream) const {
  std::string tag = settings_.timestamps ? timestamp() : "";
  if (settings_.tags) tag += fmt::format("[{}] ", member.rank);
  report_(Output{tagged(lines, tag), is_error_stream});
}

void Crew::read_traceback(WorkerId worker) {
  Member& member = members_.at(worker);
  if (!member.listening) return;
  std::optional<std::string> traceback;
  try {
    traceback = member.tracebacks->poll();
  } catch (const FormatError&) {
    member.listening.reset();  // The command uses that descriptor for something else.
  }
  if (traceback || member.tracebacks->closed()) member.listening.reset();
  if (!traceback) return;
  member.output->drain();
  member.errors->drain();
  if (!member.error_log.empty()) std::ofstream(member.error_log, std::ios::app) << *traceback;
  report_(Raised{worker, std::move(*traceback)});
}

void Crew::reap() {
  int status = 0;
  for (int pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    const auto found =
        std::ranges::find(members_, pid, [](const auto& item) { return item.second.pid; });
    if (found == members_.end()) continue;
    const WorkerId worker = found->first;
    ::killpg(pid, SIGKILL);  // Its loaders, and whatever else it started.
    read_traceback(worker);
    found->second.output->drain();
    found->second.errors->drain();
    members_.erase(found);
    if (members_.empty()) kill_children_except(elders_);
    report_(Exited{worker, WIFSIGNALED(status) ? WTERMSIG(status) : 0, WEXITSTATUS(status)});
  }
}

}  // namespace ripstop::launch
