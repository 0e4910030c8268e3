#include "cluster/event_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/file_system.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

std::string_view whole_lines(std::string_view text) {
  return text.substr(0, text.rfind('\n') + 1);
}

/// Calls `take` with each whole line from the last back, until it returns false.
void read_backwards(std::string_view text, const std::function<bool(std::string_view)>& take) {
  for (std::string_view rest = whole_lines(text); !rest.empty();) {
    const std::string_view earlier = whole_lines(rest.substr(0, rest.size() - 1));
    if (!take(rest.substr(earlier.size()))) return;
    rest = earlier;
  }
}

std::unique_ptr<Mapping> map_log(const std::filesystem::path& directory) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(directory / kEventsFileName, ignored)) return nullptr;
  return std::make_unique<Mapping>(open_file(directory / kEventsFileName, O_RDONLY),
                                   Mapping::Access::kRead);
}

/// Takes events from the newest back, until it has seen enough.
class Summary {
 public:
  void take(const json::value& event) {
    const std::string name = string_of(member(event, "event"));
    const std::optional<std::string_view> state = final_state_after(name);
    if (std::exchange(newest_, false) && state) {
      last.state = *state;
      last.message = string_of(member(event, "message"));
    } else if (name == "step" && !has_step_) {
      last.next_step = count_of(member(event, "step")) + 1;
      last.epoch = count_of(member(event, "epoch"));
      last.loss = member(event, "loss");
      has_step_ = true;
    } else if (name == "checkpoint" && last.checkpoint_step.is_null()) {
      last.checkpoint_step = member(event, "step");
    }
  }

  [[nodiscard]] bool complete() const { return has_step_ && !last.checkpoint_step.is_null(); }

  LastEvents last;

 private:
  bool newest_ = true;
  bool has_step_ = false;
};

}  // namespace

double time_after(double earlier) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const auto now_us = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  return std::max(static_cast<double>(now_us), std::round(earlier * 1e6) + 1) / 1e6;
}

std::string event_line(double time, std::string_view event, const json::object& fields) {
  json::object record{{"time", time}, {"event", event}};
  record.insert(fields.begin(), fields.end());
  return to_text(record);
}

std::optional<double> time_of(std::string_view line) {
  if (!line.starts_with(R"({"time":)")) return std::nullopt;
  line.remove_prefix(std::min(line.size(), line.find_first_of("0123456789")));
  double time = 0;
  const auto result = std::from_chars(line.data(), line.data() + line.size(), time);
  return result.ec == std::errc{} ? std::optional(time) : std::nullopt;
}

bool is_local_event(std::string_view line) {
  // Within a string the quotes would be escaped, and only metrics have keys of the user's choice.
  return line.find(fmt::format("\"{}\":", kLocalEventKey)) < line.find(R"("metrics":)");
}

std::optional<std::string_view> final_state_after(std::string_view event) {
  if (event == "done") return "finished";
  if (event == "stop") return "stopped";
  if (event == "fail") return "failed";
  return std::nullopt;
}

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos;) {
    lines.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  return lines;
}

std::string read_events_after(const std::filesystem::path& directory, double time) {
  std::vector<std::string_view> lines;
  const std::unique_ptr<Mapping> file = map_log(directory);
  read_backwards(file ? text_of(file->bytes()) : "", [&](std::string_view line) {
    const std::optional<double> when = time_of(line);
    if (!when || is_local_event(line)) return true;
    if (*when > time) lines.push_back(line);
    return *when > time;
  });
  return fmt::to_string(fmt::join(lines.rbegin(), lines.rend(), ""));
}

double last_time_in(std::string_view text) {
  std::optional<double> time;
  read_backwards(text, [&](std::string_view line) {
    if (!is_local_event(line)) time = time_of(line);
    return !time;
  });
  return time.value_or(0);
}

double last_event_time(const std::filesystem::path& directory) {
  const std::unique_ptr<Mapping> file = map_log(directory);
  return file ? last_time_in(text_of(file->bytes())) : 0;
}

void check_events_version(const std::filesystem::path& directory) {
  constexpr std::string_view kMark = R"("event": "start", "version": )";
  const std::unique_ptr<Mapping> file = map_log(directory);
  if (!file || file->bytes().empty()) return;
  std::string_view rest = text_of(file->bytes());
  while (const void* found = ::memmem(rest.data(), rest.size(), kMark.data(), kMark.size())) {
    rest.remove_prefix(static_cast<const char*>(found) - rest.data() + kMark.size());
    std::uint64_t version = 0;
    std::from_chars(rest.data(), rest.data() + rest.size(), version);
    if (version <= kEventsVersion) continue;
    throw StorageError(
        fmt::format("{} has version {}, and this release reads up to {}. Upgrade Ripstop.",
                    (directory / kEventsFileName).string(), version, kEventsVersion));
  }
}

EventLog::EventLog(const std::filesystem::path& directory)
    : path_(directory / kEventsFileName), file_(open_file(path_, O_RDWR | O_CREAT | O_APPEND)) {
  check_events_version(directory);
  const std::size_t whole =
      whole_lines(text_of(Mapping(file_, Mapping::Access::kRead).bytes())).size();
  check_system(::ftruncate(file_.get(), static_cast<off_t>(whole)), "repair the event log");
}

void EventLog::append(const std::string& line) {
  if (unwritten_.size() < kMostUnwrittenBytes) unwritten_ += line + "\n";
  unwritten_.erase(0, write_fully(file_, bytes_of(unwritten_)));
  trouble_.reset();
  if (!unwritten_.empty())
    trouble_ = fmt::format("cannot write {}: {}", path_.string(), errno_text());
}

std::optional<LastEvents> read_last_events(const std::filesystem::path& directory) {
  const std::unique_ptr<Mapping> file = map_log(directory);
  if (!file) return std::nullopt;
  check_events_version(directory);
  Summary summary;
  read_backwards(text_of(file->bytes()), [&](std::string_view line) {
    try {
      summary.take(parse_loose_object(line));
    } catch (const FormatError&) {
      return true;  // One damaged line should not hide the others.
    }
    return !summary.complete();
  });
  return summary.last;
}

}  // namespace ripstop
