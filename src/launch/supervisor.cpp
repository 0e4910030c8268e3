#include "launch/supervisor.h"

#include <algorithm>
#include <csignal>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/overloaded.h"
#include "launch/elastic_supervisor.h"
#include "launch/fixed_supervisor.h"

namespace ripstop::launch {
namespace {

/// For a killed process to vanish. One in an uninterruptible sleep must not hold the job.
constexpr Millis kPatience{15'000};

}  // namespace

std::unique_ptr<Supervisor> Supervisor::create(const Policy& policy, Hooks hooks) {
  if (policy.elastic) return std::make_unique<ElasticSupervisor>(policy, std::move(hooks));
  return std::make_unique<FixedSupervisor>(policy, std::move(hooks));
}

Supervisor::Supervisor(const Policy& policy, Hooks hooks)
    : policy_(policy), hooks_(std::move(hooks)), rendezvous_(hooks_.send) {}

void Supervisor::receive(LinkId link, const ToServer& message) {
  rendezvous_.receive(link, message);
  if (const auto node = nodes_.find(link); node != nodes_.end()) node->second.silence = {};
  if (is_any<Beat, Post, Output>(message)) return;
  std::visit(Overloaded{[&](const Enlist& node) { enlist(link, node); },
                        [&](const Raised& raised) { hear(raised); },
                        [&](const Exited& exited) { hear(exited); },
                        [&](const Synced&) {
                          if (const auto worker = rendezvous_.id_at(link)) synced(*worker);
                        },
                        [](const auto&) {}},
             message);
  settle();
}

void Supervisor::enlist(LinkId link, const Enlist& node) {
  const std::string objection = status_ ? "the job has ended." : admit(link, node);
  if (objection.empty()) {
    nodes_[link] = {node};
  } else {
    hooks_.send(link, Notice{fmt::format("{} cannot take part: {}", node.name, objection)});
    hooks_.send(link, End{1});
  }
}

void Supervisor::hear(const Raised& raised) {
  if (!processes_.contains(raised.worker)) return;
  const Failure failure = Failure::of(name_of(raised.worker), raised);
  // As when a signal handler cannot save the work.
  const bool is_news = interrupted_ && failure.kind == Failure::Kind::kOwn &&
                       failure.traceback.find("\nKeyboardInterrupt") == std::string::npos;
  if (processes_.at(raised.worker).signal == 0) {
    judge(raised.worker, failure);
  } else if (policy_.verbose || (is_news && !std::exchange(has_shown_failure_, true))) {
    say(failure.report());
  }
  stop(raised.worker, 0, policy_.grace);  // Threads and exit handlers can hold it for ever.
}

void Supervisor::hear(const Exited& exited) {
  const auto found = processes_.find(exited.worker);
  if (found == processes_.end()) return;
  const Process& process = found->second;
  // A rank that something else has killed may be the cause, even if it is reported late.
  const bool as_told =
      process.signal == SIGKILL || (process.signal != 0 && exited.signal != SIGKILL);
  const bool well = exited.signal == 0 && exited.status == 0 && exited.problem.empty();
  if (!as_told && !well) judge(exited.worker, Failure::of(name_of(exited.worker), exited));
  if (!as_told && well && !process.judged && !status_) finished(exited.worker);
  processes_.erase(found);
}

void Supervisor::judge(WorkerId worker, const Failure& failure) {
  if (!std::exchange(processes_.at(worker).judged, true) && !status_) failed(worker, failure);
}

void Supervisor::lose(LinkId link) {
  rendezvous_.hang_up(link);
  if (nodes_.contains(link)) drop_node(link, "whose launcher has ended");
  settle();
}

void Supervisor::drop_node(LinkId link, const std::string& how) {
  const auto is_there = [link](const auto& item) { return item.second.node == link; };
  for (const auto& item : processes_) {
    if (!is_there(item) || item.second.signal != 0) continue;
    const std::string summary =
        fmt::format("rank {} was lost with {}, {}", item.second.rank, nodes_.at(link).name, how);
    judge(item.first, {Failure::Kind::kKilled, summary});
  }
  std::erase_if(processes_, is_there);
  nodes_.erase(link);
  node_lost(link);
}

void Supervisor::tick(Millis elapsed) {
  rendezvous_.tick(elapsed);
  for (auto& [worker, process] : processes_) {
    if (!process.kill_in) continue;
    *process.kill_in -= elapsed;
    if (*process.kill_in <= Millis{0} && process.signal != SIGKILL) stop(worker, SIGKILL, {});
  }
  std::erase_if(processes_, [](const auto& item) {
    return item.second.kill_in && *item.second.kill_in < -kPatience;
  });
  std::vector<LinkId> silent;
  for (auto& [link, node] : nodes_) {
    node.silence += elapsed;
    if (node.silence > policy_.evict_after) silent.push_back(link);
  }
  for (const LinkId link : silent) {
    hooks_.hang_up(link);
    drop_node(link, "which has fallen silent");
  }
  settle(elapsed);
}

void Supervisor::interrupt(int signal) {
  if (signal == SIGUSR1 || signal == SIGUSR2) {
    for (const auto& [worker, process] : processes_) {
      hooks_.send(process.node, Signal{worker, signal});
    }
    return;
  }
  const bool again = std::exchange(interrupted_, true);
  if (!status_) {
    report_failures();
    say(fmt::format("stopped by {}.", signal_name(signal)));
  }
  status_ = status_.value_or(128 + signal);
  for (const auto& [worker, process] : processes_) {
    stop(worker, again && signal == SIGINT ? SIGKILL : signal, policy_.shutdown_grace);
  }
  settle();
}

void Supervisor::fail(const std::string& reason, int status) {
  if (status_) return;
  report_failures();
  say(reason);
  conclude(status);
}

void Supervisor::start(LinkId node, const Start& order) {
  processes_[order.worker] = {.node = node, .rank = order.place.rank};
  hooks_.send(node, order);
  if (policy_.verbose) {
    say(fmt::format("starting rank {} of {} on {}.", order.place.rank, order.place.size,
                    nodes_.at(node).name));
  }
}

void Supervisor::stop(WorkerId worker, int signal, Millis grace) {
  Process& process = processes_.at(worker);
  process.kill_in = std::min(process.kill_in.value_or(grace), grace);
  if (signal == 0 || process.signal == signal || process.signal == SIGKILL) return;
  process.signal = signal;
  hooks_.send(process.node, Signal{worker, signal});
}

void Supervisor::conclude(int status) {
  status_ = status;
  for (const auto& [worker, process] : processes_) {
    if (!process.kill_in) stop(worker, SIGTERM, policy_.grace);
  }
}

void Supervisor::settle(Millis elapsed) {
  if (!status_) review(elapsed);
  if (!status_ || !processes_.empty() || std::exchange(ended_, true)) return;
  for (const auto& [link, node] : nodes_) hooks_.send(link, End{*status_});
}

void Supervisor::say(const std::string& text) const {
  hooks_.say(text);
  for (const auto& [link, node] : nodes_) {
    if (node.wants_notices) hooks_.send(link, Notice{text});
  }
}

std::string Supervisor::name_of(WorkerId worker) const {
  const Process& process = processes_.at(worker);
  if (nodes_.size() == 1) return fmt::format("rank {}", process.rank);
  return fmt::format("rank {} on {}", process.rank, nodes_.at(process.node).name);
}

}  // namespace ripstop::launch
