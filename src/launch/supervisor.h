// Decides which ranks run, and when they stop. Messages and time go in, and it does no I/O.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "launch/failure.h"
#include "launch/messages.h"
#include "launch/rendezvous.h"

namespace ripstop::launch {

struct Policy {
  /// For the hosts to come, and for an elastic worker to reach the rendezvous.
  Millis start_timeout{600'000};
  /// Between SIGTERM and SIGKILL after a failure.
  Millis grace{5'000};
  /// The same after a signal to the launcher, when ranks may save their work.
  Millis shutdown_grace{30'000};
  /// For a silent host, or a silent elastic worker.
  Millis evict_after{30'000};
  bool verbose = false;

  // A job of fixed size.
  std::uint32_t min_hosts = 1;
  std::uint32_t max_hosts = 1;
  std::uint32_t max_restarts = 0;

  // An elastic job.
  bool elastic = false;
  bool discovers = false;  ///< More slots may come, through `offer`.
  std::uint32_t first_workers = 1;
  std::uint32_t min_workers = 1;
  std::uint32_t max_workers = UINT32_MAX;
  std::optional<std::uint32_t> reset_limit;
  Millis elastic_timeout{600'000};  ///< For enough slots.
};

using Slots = std::map<std::string, std::uint32_t>;

/// Keeps track of nodes and their processes. A subclass says what follows from each event.
class Supervisor {
 public:
  struct Hooks {
    Sender send;
    std::function<void(LinkId)> hang_up;
    std::function<void(const std::string&)> say;
  };

  static std::unique_ptr<Supervisor> create(const Policy& policy, Hooks hooks);
  virtual ~Supervisor() = default;

  void receive(LinkId link, const ToServer& message);
  void lose(LinkId link);
  void tick(Millis elapsed);
  /// The launcher has got a signal. SIGUSR1 and SIGUSR2 are only passed on.
  void interrupt(int signal);
  /// Stops the job.
  void fail(const std::string& reason, int status = 1);
  /// The slots that are now to be used, by the name of their host.
  virtual void offer(const Slots& /*slots*/) {}

  /// The launcher's exit status, once no rank is left.
  [[nodiscard]] std::optional<int> status() const { return ended_ ? status_ : std::nullopt; }
  [[nodiscard]] bool has_nodes() const { return !nodes_.empty(); }

 protected:
  struct Node : Enlist {
    Millis silence{0};
  };
  struct Process {
    LinkId node = 0;
    std::uint32_t rank = 0;
    bool judged = false;  ///< How it ends says nothing more.
    int signal = 0;       ///< The last with which it was told to stop.
    std::optional<Millis> kill_in;
  };

  Supervisor(const Policy& policy, Hooks hooks);

  /// Returns why the node is not wanted, or nothing.
  virtual std::string admit(LinkId link, const Enlist& node) = 0;
  /// After its processes have failed.
  virtual void node_lost(LinkId /*link*/) {}
  /// Each process gets one of these two calls, unless it was stopped.
  virtual void finished(WorkerId worker) = 0;
  virtual void failed(WorkerId worker, const Failure& failure) = 0;
  virtual void synced(WorkerId /*worker*/) {}
  /// Says what has been held back in the search for a first cause.
  virtual void report_failures() {}
  /// Follows every event, until the job's status is decided.
  virtual void review(Millis elapsed) = 0;

  void start(LinkId node, const Start& order);
  /// Sends `signal`, unless it is 0, and SIGKILL after `grace`.
  void stop(WorkerId worker, int signal, Millis grace);
  void conclude(int status);
  [[nodiscard]] bool concluded() const { return status_.has_value(); }
  void say(const std::string& text) const;
  [[nodiscard]] std::string name_of(WorkerId worker) const;

  // NOLINTBEGIN(readability-identifier-naming)
  const Policy policy_;
  const Hooks hooks_;
  Rendezvous rendezvous_;
  std::map<LinkId, Node> nodes_;
  std::map<WorkerId, Process> processes_;
  // NOLINTEND(readability-identifier-naming)

 private:
  void enlist(LinkId link, const Enlist& node);
  void drop_node(LinkId link, const std::string& how);
  void hear(const Raised& raised);
  void hear(const Exited& exited);
  void judge(WorkerId worker, const Failure& failure);
  void settle(Millis elapsed = {});

  std::optional<int> status_;
  bool interrupted_ = false;
  bool has_shown_failure_ = false;  ///< Since the interruption.
  bool ended_ = false;
};

}  // namespace ripstop::launch
