#include "agent/fork_server.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "net/wire.h"
#include "ripstop/errors.h"
#include "worker/socket_link.h"

namespace ripstop {
namespace {

struct Order {
  WorkerId worker = 0;
  ChildFds fds;
};

/// An order is one frame for each descriptor.
std::optional<Order> receive_order(Channel& agent) {
  Order order;
  for (Fd& fd : order.fds) {
    const std::optional<std::string> frame = agent.receive();
    if (!frame) return std::nullopt;
    order.worker = wire::decode<WorkerId>(*frame);
    fd = agent.take_attachment();
  }
  return order;
}

/// Returns the grandchild's pid once it is an orphan, or 0 in the grandchild.
int fork_twice(const std::function<int()>& fork) {
  auto [reader, writer] = socket_pair();
  const int middle = fork();
  if (middle == 0) {
    const int pid = fork();
    ::setpgid(pid, pid);  // In both, so that it holds whichever runs first.
    if (pid == 0) return 0;
    Channel(std::move(writer)).send(wire::encode(pid));
    ::_exit(0);
  }
  writer = {};
  while (::waitpid(middle, nullptr, 0) < 0 && errno == EINTR) {
  }
  const std::optional<std::string> frame = Channel(std::move(reader)).poll();
  if (!frame) throw Error("cannot fork a worker");
  return wire::decode<int>(*frame);
}

}  // namespace

void request_fork(Channel& server, WorkerId worker, const ChildFds& fds) {
  for (const Fd& fd : fds) server.post(wire::encode(worker), fd.duplicate());
  server.flush();
}

std::optional<Forked> poll_forked(Channel& server) {
  const std::optional<std::string> frame = server.poll();
  return frame ? std::optional(wire::decode<Forked>(*frame)) : std::nullopt;
}

std::optional<WorkerId> serve_forks(const std::function<int()>& fork) {
  // On a copy, because a worker's own socket takes the original's place.
  Fd original(kLinkFd);
  Channel agent(original.duplicate());
  original.release();
  while (std::optional<Order> order = receive_order(agent)) {
    const int pid = fork_twice(fork);
    if (pid == 0) {
      install(std::move(order->fds));
      return order->worker;
    }
    agent.send(wire::encode(Forked{order->worker, pid}));
  }
  return std::nullopt;
}

}  // namespace ripstop
