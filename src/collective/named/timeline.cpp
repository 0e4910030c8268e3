#include "collective/named/timeline.h"

#include <fcntl.h>

#include <algorithm>
#include <cctype>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/file_system.h"
#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

std::int64_t microseconds(Clock::duration duration) {
  return std::chrono::duration_cast<std::chrono::microseconds>(duration).count();
}

}  // namespace

void Timeline::start(const std::filesystem::path& path, bool mark_rounds) {
  stop();
  const std::scoped_lock lock(mutex_);
  file_ = open_file(path, O_WRONLY | O_CREAT | O_TRUNC);
  path_ = path;
  mark_rounds_ = mark_rounds;
  origin_ = Clock::now();
  sets_.clear();
  rows_.clear();
  empty_ = true;
  write("[");  // Viewers do not miss the closing bracket, so a killed job leaves a usable file.
  recording_ = true;
}

void Timeline::stop() {
  const std::scoped_lock lock(mutex_);
  if (!recording_.exchange(false)) return;
  write("\n]\n");
  file_ = {};
  if (fault_.empty()) return;
  throw StorageError(
      fmt::format("cannot write the timeline {}: {}.", path_.string(), std::exchange(fault_, {})));
}

void Timeline::write(const std::string& text) {
  if (fault_.empty() && write_fully(file_, bytes_of(text)) < text.size()) fault_ = errno_text();
}

void Timeline::put(const json::object& event) {
  write((std::exchange(empty_, false) ? "\n" : ",\n") + to_text(event));
}

json::object Timeline::event(std::span<const int> ranks, const std::string& row,
                             std::string_view name, std::string_view phase,
                             Clock::time_point time) {
  const auto [set, new_set] =
      sets_.try_emplace(list_ranks({ranks.begin(), ranks.end()}), sets_.size());
  const auto [place, new_row] = rows_.try_emplace({set->second, row}, rows_.size());
  const auto base = [pid = set->second, tid = place->second](std::string_view title,
                                                             std::string_view ph) {
    return json::object{{"name", title}, {"ph", ph}, {"pid", pid}, {"tid", tid}};
  };
  const auto christen = [&](std::string_view what, const std::string& text) {
    json::object metadata = base(what, "M");
    metadata["args"] = json::object{{"name", text}};
    put(metadata);
  };
  if (new_set) christen("process_name", set->first);
  if (new_row) christen("thread_name", row);
  json::object result = base(name, phase);
  result["ts"] = microseconds(std::max(time, origin_) - origin_);
  return result;
}

void Timeline::record(std::span<const int> ranks, const Task& task) {
  if (!recording_) return;
  const std::scoped_lock lock(mutex_);
  if (!recording_) return;
  const Verdict& verdict = task.verdict;
  const Request& request = verdict.request();
  const std::string row =
      request.name.empty() || request.tensors.empty() ? request.label() : request.name;
  const auto span = [&](const std::string& name, Clock::time_point from, Clock::time_point to,
                        json::object arguments) {
    json::object record = event(ranks, row, name, "X", from);
    record["dur"] = microseconds(std::max(to, origin_) - origin_) - record["ts"].as_int64();
    record["args"] = std::move(arguments);
    put(record);
  };
  std::string kind(name_of(request.kind));
  for (char& letter : kind) letter = static_cast<char>(std::toupper(letter));

  auto [first, ready] = std::ranges::minmax(verdict.heard);
  if (task.own != nullptr) first = std::min(first, task.own->submitted);
  span("NEGOTIATE_" + kind, first, ready, {{"cached", verdict.cached}});
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    if (!verdict.requests[rank]) continue;
    put(event(ranks, row, list_ranks({ranks[rank]}), "i", verdict.heard[rank]));
  }
  json::array tensors;
  for (const Layout& tensor : request.tensors) {
    tensors.emplace_back(fmt::format("{} {}", name_of(tensor.dtype), tensor.shape));
  }
  json::object arguments{{"tensors", std::move(tensors)}};
  if (task.fused > 0) arguments["fused"] = task.fused;
  if (!verdict.objection.empty()) arguments["error"] = verdict.objection;
  span(kind, task.started, Clock::now(), std::move(arguments));
}

void Timeline::record_round(std::span<const int> ranks) {
  if (!recording_) return;
  const std::scoped_lock lock(mutex_);
  if (recording_ && mark_rounds_) put(event(ranks, "rounds", "CYCLE_START", "i", Clock::now()));
}

}  // namespace ripstop::named
