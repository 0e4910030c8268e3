#include "coordinator/event_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>

#include <fmt/format.h>

#include "base/file_system.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::string_view kFileName = "events.jsonl";
constexpr std::size_t kMostUnwrittenBytes = std::size_t{64} << 20;

std::string_view whole_lines(std::string_view text) {
  return text.substr(0, text.rfind('\n') + 1);
}

double unix_time() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<double>(std::chrono::duration_cast<std::chrono::microseconds>(now).count()) /
         1e6;
}

/// Takes events from the newest back, until it has seen enough.
class Summary {
 public:
  void take(const json::value& event) {
    const std::string name = string_of(member(event, "event"));
    if (std::exchange(newest_, false) && (name == "done" || name == "stop" || name == "fail")) {
      last.state = name == "done" ? "finished" : (name == "stop" ? "stopped" : "failed");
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

EventLog::EventLog(const std::filesystem::path& directory)
    : path_(directory / kFileName), file_(open_file(path_, O_RDWR | O_CREAT | O_APPEND)) {
  const std::size_t whole =
      whole_lines(text_of(Mapping(file_, Mapping::Access::kRead).bytes())).size();
  check_system(::ftruncate(file_.get(), static_cast<off_t>(whole)), "repair the event log");
}

std::string EventLog::append(std::string_view event, const json::object& fields) {
  json::object record{{"time", unix_time()}, {"event", event}};
  record.insert(fields.begin(), fields.end());
  std::string line = to_text(record);
  if (unwritten_.size() < kMostUnwrittenBytes) unwritten_ += line + "\n";
  unwritten_.erase(0, write_fully(file_, bytes_of(unwritten_)));
  trouble_.reset();
  if (!unwritten_.empty())
    trouble_ = fmt::format("cannot write {}: {}", path_.string(), errno_text());
  return line;
}

std::optional<LastEvents> read_last_events(const std::filesystem::path& directory) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(directory / kFileName, ignored)) return std::nullopt;
  const Mapping file(open_file(directory / kFileName, O_RDONLY), Mapping::Access::kRead);
  Summary summary;
  for (std::string_view rest = whole_lines(text_of(file.bytes()));
       !rest.empty() && !summary.complete();) {
    const std::string_view earlier = whole_lines(rest.substr(0, rest.size() - 1));
    const std::string_view line = rest.substr(earlier.size());
    rest = earlier;
    try {
      summary.take(parse_object(line));
    } catch (const FormatError&) {
      continue;  // One damaged line should not hide the others.
    }
  }
  return summary.last;
}

}  // namespace ripstop
