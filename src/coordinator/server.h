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

/// The coordinator with its I/O: sockets, the clock and the run folder. It leaves processes to its
/// owner. Everything happens on the loop's thread.
class Server {
 public:
  struct Hooks {
    /// Answer with `attach`, now or later.
    std::function<void(WorkerId)> spawn;
    std::function<void(WorkerId, bool at_once)> kill;
    std::function<void(std::string_view line)> event;
    /// All files are written, and every worker has been dismissed.
    std::function<void(const Outcome&)> concluded;
  };

  /// Claims the run folder and finds its newest whole checkpoint. Throws StorageError, UsageError
  /// or MismatchError. No hook is called before the loop runs.
  Server(EventLoop& loop, const RunSettings& settings, Hooks hooks);
  ~Server();

  [[nodiscard]] std::uint64_t seed() const;

  void attach(WorkerId worker, Fd socket, int pid);
  /// `signal` is 0 if the process exited by itself, with `code`.
  void exited(WorkerId worker, int signal, int code);
  void stop(const std::string& cause);
  void abort(const Outcome& outcome);
  /// Tells the workers why the job is over, when the loop can run no more.
  void dismiss_all(const Outcome& outcome);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ripstop
