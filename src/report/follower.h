// Feeds a script's monitors from events.jsonl.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace ripstop {

/// The monitors of one call. What they throw passes through the Follower, and the event comes
/// again.
class Monitors {
 public:
  virtual ~Monitors() = default;

  virtual void on_train_begin() = 0;
  virtual void on_step(std::string_view line) = 0;
  virtual void on_eval(std::string_view line) = 0;
  virtual void on_train_end() = 0;
  virtual std::string state() = 0;
  virtual void on_save(const std::filesystem::path& record) = 0;
};

/// Gives monitors the events of one call, less the repeats of a replay. Its record in the run
/// folder says how far they have come, and holds their state. All methods throw StorageError.
class Follower {
 public:
  Follower(const std::filesystem::path& directory, std::uint64_t call);

  /// Goes on from the record, if there is one, and returns the monitors' state in it.
  std::optional<std::string> load();
  void save(Monitors& monitors) const;

  /// Passes on what has been logged since the last time.
  void poll(Monitors& monitors);
  /// The call has ended, so all of its events are in the log.
  void finish(Monitors& monitors, std::uint64_t steps_done);

  /// The steps done at the last `on_train_end`, in whichever process that was.
  [[nodiscard]] std::optional<std::uint64_t> recorded_end() const;
  /// Whether the last event that was read has ended the job.
  [[nodiscard]] bool job_ended() const { return job_ended_; }

 private:
  struct Progress {
    double time = 0;  ///< Of the last step or evaluation read. It is the same on every host.
    std::uint64_t next_step = 0;
    std::uint64_t evaluations_read = 0;   ///< Since the last step in the log.
    std::uint64_t evaluations_given = 0;  ///< Since the last step that was no repeat.
    bool began = false;
    std::optional<std::uint64_t> ended_at;
  };
  struct Record {
    Progress progress;
    std::string state;
  };

  [[nodiscard]] std::optional<Record> read() const;
  void take(Monitors& monitors, std::string_view line);
  void begin(Monitors& monitors);

  std::filesystem::path log_;
  std::filesystem::path record_;
  std::uint64_t call_;
  std::uint64_t offset_ = 0;
  Progress progress_;
  bool job_ended_ = false;
};

}  // namespace ripstop
