#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/fd.h"
#include "checkpoint/store.h"

namespace ripstop {

/// Writes checkpoints and models from shared memory to disk, in order, on a thread of its own.
///
/// A checkpoint's file stays in memory until it is on disk or no longer needed. So while the disk
/// is full, workers can still roll back to it, and the next checkpoint tries it again.
class BackgroundWriter {
 public:
  /// Called on the writer's thread, with the reason if the write failed.
  using Done = std::function<void(std::optional<std::string> error)>;

  /// Once there is a writer, nobody else may change `store`.
  BackgroundWriter(FileSystem& disk, CheckpointStore& store);
  /// Finishes all writes.
  ~BackgroundWriter();

  /// Saves `manifest`, with those of its files that no earlier checkpoint has brought.
  void save(const Manifest& manifest, std::map<CheckpointNumber, Fd> files, Done done);
  /// Replaces `path` with `content`.
  void save_as(std::filesystem::path path, Fd content, Done done);
  /// Tries the newest checkpoint again if it failed. `done` follows all writes, and learns why that
  /// checkpoint is not on disk, if it is not.
  void flush(Done done);

  /// A file of the newest checkpoint, from memory or from disk.
  Fd open(CheckpointNumber number);

 private:
  void enqueue(std::function<void()> write, Done done);
  void write_checkpoint(const Manifest& manifest);
  void run();

  FileSystem& disk_;
  CheckpointStore& store_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::map<CheckpointNumber, Fd> unwritten_;
  bool closing_ = false;

  std::optional<Manifest> uncommitted_;  // The writer thread's own.
  std::thread thread_;
};

}  // namespace ripstop
