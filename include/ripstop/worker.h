// A process's membership in a job.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ripstop/state.h"
#include "ripstop/transport.h"

namespace ripstop {

class Link;
class Session;
struct RunSettings;

/// How a job ended.
struct Outcome {
  enum class Kind : std::uint8_t { kFinished, kStopped, kFailed };
  Kind kind = Kind::kFinished;
  std::string message;
};

/// Why a worker's program cannot go on.
struct Fault {
  enum class Kind : std::uint8_t {
    kException,  ///< Retried once elsewhere if it happened in a micro-batch.
    kMismatch,   ///< A MismatchError: this worker is refused, and not replaced.
    kExit,       ///< The program chose to end with an error.
  };
  Kind kind = Kind::kException;
  std::string summary;  ///< One line.
  std::string details;  ///< A traceback, say.
};

/// One per process, shared by its `Job`s, which it must outlive. Only `is_leader`, `leave` and
/// `request_stop` may be called while another thread is in a method of it or of a `Job`.
class Worker {
 public:
  /// Receives each event as a line of JSON, on another thread. `recorded` says whether this host
  /// writes it to events.jsonl.
  using EventHandler = std::function<void(std::string_view line, bool recorded)>;

  /// Connects to the agent that started this process. Returns null if none did. Throws Error if
  /// that is of a release which speaks another protocol.
  static std::unique_ptr<Worker> from_agent();

  /// Runs a job whose only worker is this process. It resumes `directory` if that holds a
  /// checkpoint. Throws StorageError.
  static std::unique_ptr<Worker> standalone(const std::filesystem::path& directory,
                                            EventHandler on_event = {});

  ~Worker();

  /// The seed that all of the job's processes start from.
  [[nodiscard]] std::uint64_t seed() const;

  /// The lowest number that no other worker of this host had when it began. It picks a device.
  [[nodiscard]] std::uint32_t slot() const;

  /// Whether other hosts can join the job.
  [[nodiscard]] bool networked() const;

  /// The job's threads per worker, if they are decided.
  [[nodiscard]] std::optional<std::uint32_t> threads() const;

  /// The job's threads per worker. The first call decides them unless something has.
  std::uint32_t threads_for(std::uint32_t engines);

  /// States the software and hardware that decide the bits, to which it adds the CPU's vendor. Call
  /// it before training.
  void set_environment(std::vector<Field> environment);

  /// A job on several hosts needs one. Call it before training.
  void set_transport(std::unique_ptr<Transport> transport);

  /// True on one live worker, and never on one that is catching up.
  bool is_leader();

  /// Leaves the job at the next boundary, or stops a standalone one there. Async-signal-safe.
  void leave() noexcept;
  /// Has that signal call `leave`, for as long as this worker lives.
  void leave_on(int signal);

  /// Asks the whole job to save a checkpoint and stop at its next boundary.
  void request_stop(const std::string& cause);

  /// Writes `name`.safetensors into each host's run folder, atomically and in the background.
  void export_tensors(const std::string& name, const Snapshot& snapshot);
  /// The same for any file. `path` is relative. Both throw UsageError for a name of the job's own.
  void export_file(const std::string& path, std::string_view content);

  /// Whether it is in the first gradient of a step, so that `fail` has use for a state.
  [[nodiscard]] bool can_save_on_fault() const;

  /// Confirms that a loop which `Job::leave_steps` left was left on purpose. `finish` and the next
  /// call do so too.
  void settle();

  /// Each of these is the last call on a worker. A standalone one waits for all files to be
  /// written and returns the outcome. `last_good` is the state as it was at the last boundary.
  std::optional<Outcome> finish();
  std::optional<Outcome> fail(const Fault& fault, const Snapshot* last_good = nullptr);

  // Internal: for the Python package and the tests. These may change with any release.

  /// `standalone`, as one host of several, each of which is such a process.
  static std::unique_ptr<Worker> standalone(const RunSettings& settings, EventHandler on_event);
  /// For tests, which bring their own link.
  explicit Worker(std::unique_ptr<Link> link);

  /// A folder within the run folder, for exported files that are removed when the job ends.
  [[nodiscard]] const std::string& scratch() const;

  /// How many calls the program has begun. The event log numbers them from 0.
  [[nodiscard]] std::uint32_t calls() const;

  /// Asks the agent for one more process that runs the program, unless that exists. There
  /// `is_monitor` is true, and each call waits for its end and is skipped.
  void want_monitor();
  [[nodiscard]] bool is_monitor() const;

 private:
  friend class Job;
  std::unique_ptr<Session> session_;
};

}  // namespace ripstop
