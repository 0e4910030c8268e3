#include "report/events.h"

#include <array>
#include <fstream>
#include <limits>
#include <string>

#include <boost/json/monotonic_resource.hpp>
#include <boost/json/parser.hpp>
#include <fmt/format.h>

#include "base/fd.h"
#include "cluster/event_log.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;

double number_or_nan(const json::value* value) {
  return value != nullptr && value->is_number() ? value->to_number<double>()
                                                : std::numeric_limits<double>::quiet_NaN();
}

std::ifstream open_log(const fs::path& directory) {
  const fs::path path = directory / kEventsFileName;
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

/// Like `std::getline`, but a line that is over the limit comes back empty.
bool read_line(std::istream& file, std::string& line) {
  constexpr std::size_t kMostLineBytes = std::size_t{64} << 20;
  std::array<char, 4096> part;
  line.clear();
  for (std::size_t size = 0;; file.clear()) {
    const bool ended = file.getline(part.data(), part.size()).good();
    const auto count = static_cast<std::size_t>(file.gcount()) - (ended ? 1 : 0);
    size += count;
    if (size > kMostLineBytes) {
      line.clear();
    } else {
      line.append(part.data(), count);
    }
    if (ended || file.eof() || file.bad()) return ended || size > 0;
  }
}

}  // namespace

LogDamage read_events(const fs::path& directory,
                      const std::function<void(const json::object&)>& take) {
  std::ifstream file = open_log(directory);
  check_events_version(directory);
  json::parse_options options;
  options.allow_invalid_utf8 = true;  // Messages quote paths.
  json::parser parser({}, options);
  std::array<unsigned char, 4096> memory{};
  LogDamage damage;
  for (std::string line; read_line(file, line);) {
    json::monotonic_resource arena(memory.data(), memory.size());
    boost::system::error_code error;
    parser.reset(&arena);
    bool whole = false;
    try {
      check_json_size(line);
      parser.write(line, error);
      whole = !error;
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
  if (const json::value* job = event.if_contains("job")) result.job = count_of(*job);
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

}  // namespace ripstop
