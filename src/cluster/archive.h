#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/store.h"
#include "cluster/hosts_file.h"
#include "coordinator/effects.h"
#include "net/event_loop.h"

namespace ripstop {

/// One host's copy of the job's events, newest checkpoint and exported files.
///
/// Whoever holds the run folder's lock writes them there. Hosts that share a folder with that one
/// keep them in memory, and write what is missing if the folder falls to them.
class Archive {
 public:
  /// For the events that concern this copy alone.
  using Notify = std::function<void(const Event&)>;
  using Closed = std::function<void(const std::optional<std::string>& error)>;

  Archive(EventLoop& loop, const RunSettings& settings, Notify notify);
  ~Archive();

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  [[nodiscard]] bool writes() const { return folder_ != nullptr; }
  /// The step of the newest checkpoint that is safe.
  [[nodiscard]] std::optional<std::uint64_t> saved_step() const { return saved_step_; }

  /// Takes the folder, and finds its newest whole checkpoint. Throws StorageError.
  CheckpointStore::Recovery claim();
  /// Notes the job's hosts. From now on it takes the folder whenever none of them has it.
  void follow(HostsFile hosts);
  void tick();

  void append(const std::string& line);
  /// The job's events after that time, in whole lines.
  [[nodiscard]] std::string events_after(double time) const;

  /// Of the files that `manifest` needs, `files` has those that the checkpoint before lacks.
  void save(const Manifest& manifest, std::map<CheckpointNumber, Fd> files,
            const std::function<void()>& done);
  /// The same for one new file, which another thread joins if it comes in several parts.
  void save_parts(const Manifest& manifest, std::vector<Fd> parts,
                  const std::function<void()>& done);
  [[nodiscard]] Fd open(CheckpointNumber number);

  /// Throws FormatError unless `path` lies within the folder.
  void export_file(const std::string& path, Fd content);
  /// None if somebody has removed it.
  [[nodiscard]] Fd open_export(const std::string& path) const;

  /// Finishes all writes. If the job is over and another host has the folder, it waits until that
  /// has written the same. If that takes too long, they go to the folder "rescue" within it.
  void close(bool job_is_over, const Closed& closed);
  /// Gives up the folder, after `close`.
  void release();

 private:
  struct Folder;
  using Done = std::function<void(std::optional<std::string> error)>;

  struct Joining {
    Manifest manifest;
    std::function<void()> done;
    std::future<Fd> file;
  };

  /// Waits for that thread, if there is one.
  void finish_joining();
  [[nodiscard]] bool orphaned() const;
  /// Returns whether there is nothing more to wait for.
  bool secure(bool waited_enough);
  void flush(const Closed& closed);
  void begin_claim(const std::filesystem::path& directory, Fd lock = {});
  void finish_claim();
  void write_checkpoint(const std::function<void()>& done);
  void write_export(const std::string& path);
  void write_hosts();
  void note_saved(const Manifest& manifest);
  void warn(const std::string& message);
  Done later(Done callback);

  EventLoop& loop_;
  Notify notify_;
  std::filesystem::path named_;  // As the user has it.
  std::filesystem::path directory_;
  std::size_t keep_;
  std::optional<HostsFile> hosts_;
  std::optional<Manifest> newest_;
  bool newest_is_safe_ = false;
  std::optional<std::uint64_t> saved_step_;
  std::map<std::string, std::optional<std::string>> export_errors_;

  // What is not with the folder's writer yet.
  std::deque<std::string> lines_;
  std::size_t line_bytes_ = 0;
  std::map<CheckpointNumber, Fd> files_;
  std::map<std::string, std::shared_ptr<Fd>> exports_;

  std::optional<std::string> unusable_;  // Why the folder cannot be taken.
  std::chrono::steady_clock::time_point next_claim_;
  std::future<std::unique_ptr<Folder>> claiming_;
  std::unique_ptr<Folder> folder_;
  std::optional<Joining> joining_;
  EventLoop::Watch closing_;
};

}  // namespace ripstop
