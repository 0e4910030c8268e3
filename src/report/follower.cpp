#include "report/follower.h"

#include <unistd.h>

#include <cmath>
#include <fstream>

#include <fmt/format.h>

#include "base/file_system.h"
#include "cluster/event_log.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::uint64_t kRecordVersion = 1;

/// Times are whole microseconds, and an older Boost may read their last bit wrongly.
double exact_time_of(const json::value& object) {
  return std::round(number_of(member(object, "time")) * 1e6) / 1e6;
}

struct Heading {
  std::string kind;
  double time = 0;
  bool ends_job = false;
  std::optional<std::uint64_t> step;  ///< Only of the call's steps and evaluations.
};

/// None for a damaged line.
std::optional<Heading> heading_of(std::string_view line, std::uint64_t call) try {
  const json::value event = parse_loose_object(line);
  const auto has = [&](std::string_view key, const json::value& wanted) {
    const json::value* found = event.get_object().if_contains(key);
    return found != nullptr && *found == wanted;
  };
  Heading heading{string_of(member(event, "event")), exact_time_of(event)};
  heading.ends_job = final_state_after(heading.kind) && !has("host_only", true);
  if ((heading.kind == "step" || heading.kind == "eval") && has("call", call)) {
    heading.step = count_of(member(event, "step"));
  }
  return heading;
} catch (const FormatError&) {
  return std::nullopt;
}

}  // namespace

Follower::Follower(const std::filesystem::path& directory, std::uint64_t call)
    : log_(directory / kEventsFileName),
      record_(directory / "monitors" / fmt::format("{}.state", call)),
      call_(call) {}

std::optional<Follower::Record> Follower::read() const try {
  if (std::error_code ignored; !std::filesystem::exists(record_, ignored)) return std::nullopt;
  const std::string text = read_file(record_);
  const std::size_t end = text.find('\n');
  if (end == std::string::npos) throw FormatError("it is cut off");
  const json::value head = parse_object(std::string_view(text).substr(0, end));
  if (const std::uint64_t version = count_of(member(head, "version")); version > kRecordVersion) {
    throw StorageError(
        fmt::format("{} has version {}, and this release reads up to {}. Upgrade Ripstop.",
                    record_.string(), version, kRecordVersion));
  }
  Progress progress{.time = exact_time_of(head),
                    .next_step = count_of(member(head, "next_step")),
                    .evaluations_read = count_of(member(head, "evaluations_read")),
                    .evaluations_given = count_of(member(head, "evaluations_given")),
                    .began = bool_of(member(head, "began"))};
  if (const json::value& at = member(head, "ended_at"); !at.is_null()) {
    progress.ended_at = count_of(at);
  }
  return Record{progress, text.substr(end + 1)};
} catch (const FormatError& error) {
  throw StorageError(
      fmt::format("{} is damaged: {}.\nRemove it, and the monitors get all events again.",
                  record_.string(), error.what()));
}

std::optional<std::string> Follower::load() {
  const std::optional<Record> record = read();
  if (!record) return std::nullopt;
  progress_ = record->progress;
  return record->state;
}

std::optional<std::uint64_t> Follower::recorded_end() const {
  const std::optional<Record> record = read();
  return record ? record->progress.ended_at : std::nullopt;
}

void Follower::save(Monitors& monitors) const {
  const json::object head{
      {"version", kRecordVersion},
      {"time", progress_.time},
      {"next_step", progress_.next_step},
      {"evaluations_read", progress_.evaluations_read},
      {"evaluations_given", progress_.evaluations_given},
      {"began", progress_.began},
      {"ended_at", progress_.ended_at ? json::value(*progress_.ended_at) : json::value()}};
  const std::string text = to_text(head) + "\n" + monitors.state();
  make_directories(record_.parent_path());
  // The host may be writing the copy that it spreads, under the usual name of a partial file.
  FileSystem().write_atomically(record_, bytes_of(text), fmt::format(".{}", ::getpid()));
  monitors.on_save(record_);
}

void Follower::poll(Monitors& monitors) {
  std::ifstream log(log_);
  log.seekg(static_cast<std::streamoff>(offset_));
  for (std::string line; std::getline(log, line).good(); offset_ += line.size() + 1) {
    take(monitors, line);
  }
}

void Follower::take(Monitors& monitors, std::string_view line) {
  const std::optional<Heading> event = heading_of(line, call_);
  if (!event) return;
  job_ended_ = event->ends_job;
  if (event->time <= progress_.time) return;
  if (event->kind == "checkpoint" && progress_.began) {
    try {
      save(monitors);
    } catch (const StorageError&) {
      return;  // A full disk must not end the job, which has warned of it.
    }
  }
  if (!event->step) return;
  const bool is_step = event->kind == "step";
  const std::uint64_t evaluations = is_step ? 0 : progress_.evaluations_read + 1;
  const bool is_repeat = *event->step < progress_.next_step ||
                         (!is_step && evaluations <= progress_.evaluations_given);
  if (!is_repeat) {
    begin(monitors);
    is_step ? monitors.on_step(line) : monitors.on_eval(line);
    progress_.next_step = *event->step + (is_step ? 1 : 0);
    progress_.evaluations_given = evaluations;
  }
  progress_.evaluations_read = evaluations;
  progress_.time = event->time;
}

void Follower::begin(Monitors& monitors) {
  if (!progress_.began) monitors.on_train_begin();
  progress_.began = true;
}

void Follower::finish(Monitors& monitors, std::uint64_t steps_done) {
  poll(monitors);
  if (progress_.ended_at != steps_done) {
    begin(monitors);
    monitors.on_train_end();
    progress_.ended_at = steps_done;
  }
  save(monitors);
}

}  // namespace ripstop
