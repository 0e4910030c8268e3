// What a Host holds. host.cpp has its life and its commands, host_orders.cpp what it does for a
// chair, and host_search.cpp what it does without one.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cluster/archive.h"
#include "cluster/chair.h"
#include "cluster/control.h"
#include "cluster/crew.h"
#include "cluster/election.h"
#include "cluster/host.h"
#include "cluster/port.h"
#include "cluster/switchboard.h"

namespace ripstop {

class Host::Impl {
 public:
  using Clock = std::chrono::steady_clock;

  Impl(EventLoop& loop, RunSettings settings, Hooks hooks);

  [[nodiscard]] std::uint64_t seed() const { return replica_.ledger.seed; }
  void attach(WorkerId worker, Fd socket, int pid);
  void exited(WorkerId worker, Exit exit);
  void leave(const std::string& cause);
  void abort(const Outcome& outcome);
  void dismiss_all(const Outcome& outcome) { switchboard_.send_to_all(Dismiss{outcome}); }

 private:
  /// The state of a host that has no chair.
  struct Search {
    Search() {}  // Or clang takes it for one that cannot be constructed, while Impl is incomplete.

    std::optional<Survey> survey;
    std::string reason;  // Why it has lost the last one.
    bool benched = false;
    bool overruled = false;
    bool explained = false;
    std::set<HostId> dead;
    Clock::time_point since = Clock::now();
    Clock::time_point alive_at = since;  // When a host of the job last answered.
    std::optional<Clock::time_point> quorum_since;
  };
  /// The link to another host's chair.
  struct Uplink {
    Card chair;
    Peer peer;
  };
  /// What becomes of the job when this host's part in it ends.
  enum class JobFate : std::uint8_t { kOver, kGoesOn, kUnknown };

  void begin();
  void tick();
  void open_control();
  void answer(const ControlRequest& request, const ControlListener::Reply& reply);
  void reply_with(json::object status);
  void reply_while_seeking();
  [[nodiscard]] std::string scratch() const;
  void note(const Event& event);
  void warn(const std::string& message) { note({"warning", {{"message", message}}}); }
  void conclude(const Outcome& outcome, JobFate fate);
  void report(Outcome outcome, JobFate fate, const std::optional<std::string>& error);

  void hear(WorkerId worker, const ToCoordinator& message);
  void tell_chair(const ToChair& message, Attachments attachments = {});
  void obey(const ToHost& message, Attachments attachments);
  void enter(const Admission& admission, Attachments attachments);
  void catch_up();
  void adopt_charter();
  void deliver(const Send& order);
  void keep(const Keep& order);
  void watch_exchange();

  void prepare_network();
  void open_port(const Address& address);
  void adopt_route(const Finding& route);
  [[nodiscard]] Standing standing() const;
  Hello hello();
  void prepare_job();
  void lose_chair(const std::string& reason, bool benched = false);
  void seek(std::string reason);
  void reconsider();
  void reconsider_as_newcomer(const Choice& choice);
  void call(const Card& chair);
  void stand();
  void take_over_if_possible(const Choice& choice);
  [[nodiscard]] std::string why_paused() const;

  EventLoop& loop_;
  RunSettings settings_;
  Hooks hooks_;
  Card card_;
  std::string data_ip_ = "127.0.0.1";  // For the workers' own connections.
  std::optional<Credentials> credentials_;
  std::vector<Address> join_addresses_;
  std::string folder_job_;  // Until it is admitted, the job that its folder knows.

  std::optional<ControlListener> control_;  // Outlives the lock: `stop` returns when it closes.
  std::deque<ControlListener::Reply> inquiries_;
  Archive archive_;
  Switchboard switchboard_;
  Crew crew_;
  Replica replica_;
  std::optional<std::vector<Event>> opening_;  // While it is about to start the job.

  std::optional<Port> port_;
  std::optional<Chair> chair_;
  std::optional<Uplink> uplink_;
  std::optional<Search> search_;
  bool admitted_ = false;         // By `chair_`, or by the one at the end of `uplink_`.
  std::uint64_t admissions_ = 0;  // So that no chair gets the answer to an earlier one's Keep.
  HostEntry announced_;           // In its latest Hello.

  // Why this host, or the whole job, was asked to end. Each new chair is told again.
  std::optional<std::string> leaving_;
  std::optional<std::string> stopping_;
  Clock::time_point asked_to_end_;

  Clock::time_point last_exchange_;
  std::optional<Survey> exchange_survey_;

  bool concluding_ = false;
  std::optional<Outcome> outcome_;  // From when its files are written, until its owner is told.
  Clock::time_point last_tick_ = Clock::now();
  EventLoop::Watch ticker_;
  EventLoop::Watch next_;
};

}  // namespace ripstop
