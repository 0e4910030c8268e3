#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "collective/buffer.h"
#include "coordinator/settings.h"
#include "net/event_loop.h"
#include "ripstop/worker.h"

namespace ripstop {

/// Throws UsageError for settings that cannot work.
void check_settings(const RunSettings& settings);

/// One machine's part in a job: its workers' sockets, its run folder, its link to the coordinator,
/// and at times the coordinator itself. It leaves processes to its owner. Everything happens on the
/// loop's thread.
class Host {
 public:
  struct Hooks {
    /// Answer with `attach`, now or later.
    std::function<void(WorkerId)> spawn;
    std::function<void(WorkerId, bool at_once)> kill;
    Worker::EventHandler event;
    /// All files are written, and every worker has been dismissed.
    std::function<void(const Outcome&)> concluded;
  };

  /// A host that starts a job claims the run folder and finds its newest whole checkpoint. Throws
  /// StorageError, UsageError or MismatchError. No hook is called before the loop runs.
  Host(EventLoop& loop, const RunSettings& settings, Hooks hooks);
  ~Host();

  /// The job's. It is known by the time of the first spawn.
  [[nodiscard]] std::uint64_t seed() const;

  void attach(WorkerId worker, Fd socket, int pid);
  /// `signal` is 0 if the process exited by itself, with `code`.
  void exited(WorkerId worker, int signal, int code);
  /// Leaves at the next boundary. The last host to leave saves a checkpoint and stops the job.
  void leave(const std::string& cause);
  /// Leaves now. The job goes on if it has other hosts.
  void abort(const Outcome& outcome);
  /// Tells the workers why the job is over, when the loop can run no more.
  void dismiss_all(const Outcome& outcome);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ripstop
