// A Chrome trace of named operations, for chrome://tracing and Perfetto.
//
// Each process set is a process of the trace, and each name a thread. An operation is two spans:
// NEGOTIATE_<KIND>, with a mark for each rank as its request comes, and then <KIND>.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "base/fd.h"
#include "base/json.h"
#include "collective/named/executor.h"

namespace ripstop::named {

/// Thread-safe. It records nothing until it is started.
class Timeline {
 public:
  /// Ends any earlier file. Throws StorageError.
  void start(const std::filesystem::path& path, bool mark_rounds);
  /// Throws StorageError if any of the file could not be written.
  void stop();

  /// `ranks` are the members of the process set.
  void record(std::span<const int> ranks, const Task& task);
  void record_round(std::span<const int> ranks);

 private:
  json::object event(std::span<const int> ranks, const std::string& row, std::string_view name,
                     std::string_view phase, Clock::time_point time);
  void put(const json::object& event);
  void write(const std::string& text);

  std::atomic<bool> recording_ = false;
  std::mutex mutex_;
  std::filesystem::path path_;
  Fd file_;
  bool mark_rounds_ = false;
  Clock::time_point origin_;
  std::string fault_;
  std::map<std::string, std::size_t> sets_;
  std::map<std::pair<std::size_t, std::string>, std::size_t> rows_;
  bool empty_ = true;
};

}  // namespace ripstop::named
