#include "launch/fixed_supervisor.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include <fmt/format.h>

namespace ripstop::launch {
namespace {

/// With enough hosts but not all, how long more may come.
constexpr Millis kLastCall{5'000};
/// After an echo, how long the rank that has caused it may take to fail.
constexpr Millis kEchoTime{3'000};

}  // namespace

std::string FixedSupervisor::admit(LinkId /*link*/, const Enlist& node) {
  if (nodes_.size() == policy_.max_hosts) {
    return fmt::format("the job has all its {} hosts. Check --nnodes.", policy_.max_hosts);
  }
  for (const auto& [link, other] : nodes_) {
    if (node.index && other.index == node.index) {
      return fmt::format("{} has --node-rank {} too.", other.name, *node.index);
    }
  }
  has_newcomer_ = true;
  in_phase_ = phase_ == Phase::kGathering ? Millis{0} : in_phase_;
  return {};
}

void FixedSupervisor::finished(WorkerId worker) {
  any_finished_ = true;
  const std::uint32_t rank = processes_.at(worker).rank;
  rendezvous_.remove(rank);
  rendezvous_.close(fmt::format("rank {} has exited, so the ranks cannot meet.", rank));
}

void FixedSupervisor::failed(WorkerId /*worker*/, const Failure& failure) {
  failures_.push_back(failure);
  if (phase_ == Phase::kRunning) enter(Phase::kListening);
}

void FixedSupervisor::review(Millis elapsed) {
  in_phase_ += elapsed;
  if (phase_ == Phase::kRunning && has_newcomer_ && !any_finished_) {
    say("a host has come, so all ranks start again.");
    stop_all();
  } else if (phase_ == Phase::kListening) {
    // An echo after a rank has finished needs no other cause.
    const bool has_cause = any_finished_ || first_cause(failures_).kind != Failure::Kind::kEcho;
    if (has_cause || in_phase_ >= kEchoTime || processes_.empty()) stop_all();
  }
  if (phase_ == Phase::kRunning && processes_.empty()) return conclude(0);
  if (phase_ == Phase::kStopping && processes_.empty()) return wrap_up();
  if (phase_ == Phase::kGathering) gather();
}

void FixedSupervisor::enter(Phase phase) {
  phase_ = phase;
  in_phase_ = {};
}

void FixedSupervisor::gather() {
  if (nodes_.size() >= policy_.min_hosts) {
    if (nodes_.size() == policy_.max_hosts || in_phase_ >= kLastCall) start_all();
  } else if (in_phase_ > policy_.start_timeout) {
    fail(fmt::format("only {} of {} hosts are there after {:g} s. See --start-timeout.",
                     nodes_.size(), policy_.min_hosts,
                     std::chrono::duration<double>(policy_.start_timeout).count()));
  }
}

void FixedSupervisor::start_all() {
  std::vector<LinkId> links;  // By rank.
  for (const auto& [link, node] : nodes_) links.insert(links.end(), node.slots, link);
  std::ranges::stable_sort(links, {}, [this](LinkId link) { return nodes_.at(link).index; });
  std::vector<std::string> hosts;
  for (const LinkId link : links) hosts.push_back(std::to_string(link));

  enter(Phase::kRunning);
  rendezvous_ = Rendezvous(hooks_.send);
  any_finished_ = has_newcomer_ = false;
  for (const Place& place : places_on(hosts)) {
    const Node& first = nodes_.at(links.front());
    start(links[place.rank], {.worker = ++last_worker_,
                              .place = place,
                              .master_ip = first.ip,
                              .master_port = first.master_port,
                              .restarts = restarts_,
                              .max_restarts = policy_.max_restarts});
  }
}

void FixedSupervisor::stop_all() {
  enter(Phase::kStopping);
  for (const auto& [worker, process] : processes_) {
    if (!process.kill_in) stop(worker, SIGTERM, policy_.grace);
  }
}

void FixedSupervisor::report_failures() {
  const std::vector<Failure> failures = std::exchange(failures_, {});
  if (failures.empty()) return;
  const Failure& cause = first_cause(failures);
  for (const Failure& other : failures) {
    if (policy_.verbose && &other != &cause) say(other.report());
  }
  say(cause.report());
}

void FixedSupervisor::wrap_up() {
  if (!failures_.empty()) {
    const int status = first_cause(failures_).status;
    report_failures();
    if (restarts_ == policy_.max_restarts) return conclude(status);
    say(fmt::format("starting all ranks again: restart {} of {}.", ++restarts_,
                    policy_.max_restarts));
  }
  enter(Phase::kGathering);
  gather();
}

}  // namespace ripstop::launch
