#include "federated/node/plan_host.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <utility>

#include <fmt/format.h>

#include "agent/fork_server.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

std::string ending_of(int status) {
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  const char* name = ::sigabbrev_np(WTERMSIG(status));
  return fmt::format("was killed by SIG{}{}", name == nullptr ? "RT" : name,
                     WTERMSIG(status) == SIGKILL ? ", perhaps for lack of memory" : "");
}

}  // namespace

PlanHost::PlanHost(EventLoop& loop, std::vector<std::string> command, std::filesystem::path log,
                   Events events)
    : loop_(loop),
      command_(std::move(command)),
      log_(std::move(log)),
      events_(std::move(events)),
      children_(loop.on_signals({SIGCHLD}, [this](int /*signal*/) { reap(); })) {
  check_system(::prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt the plans' processes");
  start_server();
}

std::unique_ptr<PlanHost::Process> PlanHost::prepare(void (PlanHost::*read)()) {
  auto process = std::make_unique<Process>();
  process->output.emplace(loop_, std::move(process->plumbing.output), log_, events_.output);
  process->errors.emplace(loop_, std::move(process->plumbing.errors), log_, events_.output);
  process->channel.emplace(std::move(process->plumbing.socket));
  process->readable =
      loop_.when_readable(process->channel->fd(), [this, read] { (this->*read)(); });
  return process;
}

void PlanHost::start_server() {
  server_ = prepare(&PlanHost::read_server);
  server_->pid = spawn_process(command_, {"PYTHONHASHSEED=0"}, server_->plumbing.child);
  server_->plumbing.tie(server_->pid);
}

void PlanHost::order(const std::string& plan_hash, const json::object& order) {
  if (plan_hash != plan_hash_) end();
  if (!server_) start_server();
  if (!plan_) {
    plan_ = prepare(&PlanHost::read_plan);
    plan_hash_ = plan_hash;
    request_fork(*server_->channel, ++forks_, plan_->plumbing.child);
  }
  plan_->channel->post(to_text(order));
  flush();
}

/// No plan runs in a process that is not yet tied to this one.
void PlanHost::flush() {
  if (plan_->pid == 0) return;
  plan_->writable = plan_->channel->flush()
                        ? nullptr
                        : loop_.when_writable(plan_->channel->fd(), [this] { flush(); });
}

void PlanHost::end() {
  bury(plan_);
}

void PlanHost::read_server() {
  // One that nobody wants any more finds its socket closed, and exits.
  while (const std::optional<Forked> forked = poll_forked(*server_->channel)) {
    if (!plan_ || forked->worker != forks_) continue;
    plan_->pid = forked->pid;
    plan_->plumbing.tie(plan_->pid);
    if (::kill(plan_->pid, 0) == 0) {
      flush();
    } else {
      plan_.reset();
      events_.died("ended as it began");
    }
  }
  server_->channel->flush();
  if (server_->channel->closed()) server_->readable.reset();
}

void PlanHost::read_plan() {
  try {
    while (plan_) {
      const std::optional<std::string> frame = plan_->channel->poll();
      if (plan_->channel->closed()) plan_->readable.reset();
      if (!frame) break;
      events_.said(parse_object(*frame));
    }
  } catch (const FormatError&) {
    end();
    events_.died("wrote to the node's descriptor");
  }
}

void PlanHost::reap() {
  int status = 0;
  for (int pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    const bool was_server = server_ && pid == server_->pid;
    if (was_server) {
      read_server();
      bury(server_);
    }
    if (plan_ && plan_->pid == (was_server ? 0 : pid)) {
      end();
      events_.died(was_server ? "could not be started" : ending_of(status));
    }
  }
}

void PlanHost::bury(std::unique_ptr<Process>& process) {
  if (!process) return;
  if (process->pid != 0) ::killpg(process->pid, SIGKILL);  // With its loaders.
  process->output->drain();
  process->errors->drain();
  process.reset();
}

}  // namespace ripstop::federated
