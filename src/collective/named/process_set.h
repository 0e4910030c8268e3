// Named operations among a set of ranks, which may submit them in any order and from any thread.
//
// A submission begins a round of news (forum.h), from which every rank concludes what is ready
// (negotiation.h), and runs it (executor.h). There is no cycle time. Whoever waits for an operation
// does that work on its own thread; a thread of the set takes over only while nobody waits. Sets
// share nothing, so none can hold up another.
//
// If ranks disagree, that operation fails with MismatchError on each, and the set goes on. If a
// rank is lost or is awaited for too long, all present and later operations fail with JobFailed.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "collective/named/entrance.h"
#include "collective/named/operation.h"
#include "collective/named/team.h"

namespace ripstop::named {

class Timeline;

/// Thread-safe. In a forked child it may only be closed or destroyed, which does nothing.
class ProcessSet {
 public:
  struct Options {
    Seconds forming_timeout{60};
    /// An operation that waits for other ranks is reported this often, and fails after so long.
    Seconds stall_report{60};
    Seconds stall_timeout{1800};
    Seconds draining_timeout{10};  ///< For a transfer with a rank that has left.
    /// Takes the stall reports, on any thread. By default they go to standard error.
    std::function<void(const std::string&)> report;
    /// Runs now and then on a caller's thread while that waits, and may throw. If it does so in
    /// the middle of a transfer, the set fails.
    std::function<void()> interrupt;
    std::shared_ptr<Timeline> timeline;
  };

  /// Each member opens an Entrance, learns the others' cards somehow, and comes here.
  /// `wire` may be null on one host.
  ProcessSet(const Entrance& entrance, std::vector<Card> cards, std::unique_ptr<Wire> wire,
             Options options);
  ~ProcessSet();

  /// Never blocks. With `awaited`, the caller is about to `wait`, so no other thread is woken.
  ///
  /// Throws UsageError for a bad request, or if its name is in flight. A name stays so until a
  /// `poll` or `wait` has ended after its operation, so that timing cannot hide a duplicate.
  std::shared_ptr<Operation> submit(Request request, std::vector<Operand> operands,
                                    bool awaited = false);
  bool poll(const Operation& operation);
  /// Throws the operation's error, if it has one.
  void wait(const Operation& operation);

  /// Makes the set fail on all ranks. Once this or `close` returns, no operand is touched again.
  void abort(const std::string& reason);
  /// Leaves. Other ranks can still finish what this one has finished.
  void close();

 private:
  class Impl;

  std::unique_ptr<Impl> impl_;
  int owner_pid_;
};

}  // namespace ripstop::named
