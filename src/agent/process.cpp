#include "agent/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <string_view>
#include <tuple>

#include "net/channel.h"
#include "worker/socket_link.h"

namespace ripstop {
namespace {

static_assert(kLinkFd == 3, "ChildFds lists the socket third");

/// The end to read from, and the end to write to.
std::pair<Fd, Fd> open_pipe() {
  std::array<int, 2> ends{};
  check_system(::pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

/// Copies that are out of the way of the numbers which they are about to get.
ChildFds lifted(const ChildFds& fds) {
  ChildFds copies;
  std::ranges::transform(fds, copies.begin(), [](const Fd& fd) {
    return Fd(check_system(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 10), "duplicate a descriptor"));
  });
  return copies;
}

std::vector<std::string> environment_with(std::vector<std::string> variables) {
  const std::vector<std::string> added = variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited = *entry;
    const std::string_view name = inherited.substr(0, inherited.find('=') + 1);
    if (std::ranges::none_of(added, [&](const auto& ours) { return ours.starts_with(name); })) {
      variables.emplace_back(inherited);
    }
  }
  return variables;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

}  // namespace

Plumbing::Plumbing() {
  std::tie(output, child[0]) = open_pipe();
  std::tie(errors, child[1]) = open_pipe();
  std::tie(socket, child[2]) = socket_pair();
  std::tie(child[3], lifeline) = open_pipe();
}

void Plumbing::tie(int pid) {
  // Nobody writes to the lifeline, so its only event is its closing. O_ASYNC turns that into a
  // signal of our choice. These settings belong to the open file, which the child shares.
  const int end = child[3].get();
  ::fcntl(end, F_SETOWN, -pid);
  ::fcntl(end, F_SETSIG, SIGKILL);
  ::fcntl(end, F_SETFL, O_ASYNC);
  child = {};
}

int spawn_process(const std::vector<std::string>& command,
                  const std::vector<std::string>& variables, const ChildFds& fds) {
  std::vector<std::string> arguments = command;
  std::vector<std::string> environment = environment_with(variables);
  const std::vector<char*> argv = pointers_to(arguments);
  const std::vector<char*> envp = pointers_to(environment);
  const ChildFds sources = lifted(fds);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  int target = 0;
  for (const Fd& source : sources)
    ::posix_spawn_file_actions_adddup2(&actions, source.get(), ++target);
  // In its own group, it does not get the terminal's Ctrl-C.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  pid_t pid = 0;
  const int error =
      ::posix_spawnp(&pid, argv.front(), &actions, &attributes, argv.data(), envp.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  errno = error;
  return check_system(error == 0 ? pid : -1, "start " + command.front());
}

void install(ChildFds fds) {
  const ChildFds sources = lifted(fds);
  fds = {};
  int target = 0;
  for (const Fd& source : sources) check_system(::dup2(source.get(), ++target), "set a descriptor");
}

bool is_ignored(int signal) {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void raise_descriptor_limit() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65536));
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

}  // namespace ripstop
