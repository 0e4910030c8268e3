#include "report/events.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <string>

#include <boost/json/monotonic_resource.hpp>
#include <boost/json/parser.hpp>
#include <fmt/format.h>

#include "base/fd.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;

double number_or_nan(const json::value* value) {
  return value != nullptr && value->is_number() ? value->to_number<double>()
                                                : std::numeric_limits<double>::quiet_NaN();
}

std::ifstream open_log(const fs::path& directory) {
  const fs::path path = directory / "events.jsonl";
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::status_known(status) && !fs::is_regular_file(status)) {
    throw StorageError(fmt::format(
        "{} is no run folder: {}.\nName the folder that the job showed when it started.",
        directory.string(),
        fs::exists(directory, ignored) ? "it has no events.jsonl" : "it does not exist"));
  }
  std::ifstream file(path);
  if (!file) throw StorageError(fmt::format("cannot read {}: {}", path.string(), errno_text()));
  return file;
}

}  // namespace

LogDamage read_events(const fs::path& directory,
                      const std::function<void(const json::object&)>& take) {
  std::ifstream file = open_log(directory);
  json::parse_options options;
  options.allow_invalid_utf8 = true;  // Messages quote paths.
  json::parser parser({}, options);
  std::array<unsigned char, 4096> memory{};
  LogDamage damage;
  for (std::string line; std::getline(file, line);) {
    json::monotonic_resource arena(memory.data(), memory.size());
    boost::system::error_code error;
    parser.reset(&arena);
    parser.write(line, error);
    bool whole = !error;
    try {
      if (whole) take(object_of(parser.release()));
    } catch (const FormatError&) {
      whole = false;
    }
    parser.reset();  // It may still point into the arena.
    if (!whole && file.eof()) damage.cut_off = true;
    if (!whole && !file.eof()) ++damage.lines;
  }
  if (file.bad()) {
    throw StorageError(
        fmt::format("cannot read the events of {}: {}", directory.string(), errno_text()));
  }
  return damage;
}

std::string_view text_at(const json::object& event, std::string_view key) {
  const json::value* value = event.if_contains(key);
  return value != nullptr && value->is_string() ? std::string_view(value->get_string()) : "";
}

double number_at(const json::object& event, std::string_view key) {
  return number_or_nan(event.if_contains(key));
}

std::optional<Measurement> measurement_of(const json::object& event) {
  const std::string_view name = text_at(event, "event");
  if (name != "step" && name != "eval") return std::nullopt;
  const json::value* step = event.if_contains("step");
  const json::value* call = event.if_contains("call");
  if (step == nullptr) throw FormatError("an event lacks its step");
  Measurement result{.training = name == "step"};
  result.before = result.after = {call == nullptr ? 0 : count_of(*call), count_of(*step)};
  if (result.training) {
    ++result.after.steps_done;
    result.values.push_back({"loss", number_at(event, "loss")});
  }
  if (const json::value* metrics = event.if_contains("metrics")) {
    for (const auto& metric : object_of(*metrics)) {
      result.values.push_back({metric.key(), number_or_nan(&metric.value())});
    }
  }
  return result;
}

Course::Place Course::follow(const Measurement& measurement) {
  const std::uint64_t call = measurement.before.call;
  const bool replays = !calls_.empty() && measurement.before < calls_.back().end;
  if (replays && call < calls_.back().end.call) {
    std::erase_if(calls_, [&](const Call& later) { return later.end.call > call; });
    latest_.clear();
    for (std::size_t kept = 0; kept < calls_.size(); ++kept) note_latest(kept);
  }
  if (calls_.empty() || calls_.back().end.call != call) {
    calls_.push_back({.job = job_of_new_call(measurement)});
    note_latest(calls_.size() - 1);
  }
  calls_.back().end = measurement.after;
  return {calls_.back().job, replays};
}

// Events do not name their Job, but a call begins at the step where its Job stood. Of several Jobs
// that stand there, the last to have run is evaluated, and the first takes its turn to train.
std::size_t Course::job_of_new_call(const Measurement& first) const {
  std::vector<std::size_t> fitting;
  for (const std::size_t call : latest_) {
    if (calls_[call].end.steps_done == first.before.steps_done) fitting.push_back(call);
  }
  if (!fitting.empty()) {
    return calls_[first.training ? std::ranges::min(fitting) : std::ranges::max(fitting)].job;
  }
  return first.before.steps_done == 0 || calls_.empty() ? latest_.size() : calls_.back().job;
}

void Course::note_latest(std::size_t call) {
  const std::size_t job = calls_[call].job;
  latest_.resize(std::max(latest_.size(), job + 1));
  latest_[job] = call;
}

}  // namespace ripstop
