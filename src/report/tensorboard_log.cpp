#include "report/tensorboard_log.h"

#include <fcntl.h>

#include <utility>

#include <fmt/format.h>

#include "base/file_system.h"
#include "report/tensorboard_records.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::size_t kMostUnwrittenBytes = std::size_t{16} << 20;

}  // namespace

TensorBoardLog::TensorBoardLog(const std::filesystem::path& directory)
    : directory_(std::filesystem::absolute(directory)) {}

std::optional<std::string> TensorBoardLog::take(std::string_view line) {
  try {
    const json::object event = parse_object(line);
    if (const auto measurement = measurement_of(event)) write(event, *measurement);
  } catch (const FormatError&) {
    return std::nullopt;  // A message that is not UTF-8 has no scalars.
  } catch (const StorageError& error) {
    if (!std::exchange(warned_, true)) {
      return fmt::format("{}. Training goes on, and TensorBoard's curves may be incomplete.",
                         error.what());
    }
  }
  return std::nullopt;
}

void TensorBoardLog::write(const json::object& event, const Measurement& measurement) {
  const std::uint64_t job = measurement.job;
  const bool replays = course_.follow(measurement);
  const double time = number_at(event, "time");
  const auto [entry, is_new] = files_.try_emplace(job);
  File& file = entry->second;
  if (is_new) {
    file.path = directory_ / "tensorboard" / (job == 0 ? "" : fmt::format("job-{}", job + 1)) /
                fmt::format("events.out.tfevents.{:.6f}.ripstop", time);
    file.unwritten = tensorboard::version_record(time);
  }
  if (is_new || replays) {
    file.unwritten += tensorboard::restart_record(time, measurement.before.steps_done + 1);
  }

  std::vector<tensorboard::Scalar> scalars;
  const std::string phase = measurement.training ? "training/" : "validation/";
  for (const auto& [name, number] : measurement.values) {
    scalars.push_back({phase + std::string(name), number});
  }
  if (measurement.training) {
    scalars.push_back({"run/workers", number_at(event, "workers")});
    if (const double seconds = time - std::exchange(last_step_time_, time).value_or(time);
        seconds > 0) {
      scalars.push_back({"run/samples_per_s", number_at(event, "samples") / seconds});
    }
  }
  if (file.unwritten.size() < kMostUnwrittenBytes) {
    file.unwritten += tensorboard::scalars_record(time, measurement.after.steps_done, scalars);
  }
  flush(file);
}

void TensorBoardLog::flush(File& file) {
  if (open_path_ != file.path) {
    make_directories(file.path.parent_path());
    open_ = open_file(file.path, O_WRONLY | O_CREAT | O_APPEND);
    open_path_ = file.path;
  }
  // The rest of a record that was cut short follows it later, so the file stays readable.
  file.unwritten.erase(0, write_fully(open_, bytes_of(file.unwritten)));
  if (!file.unwritten.empty()) {
    throw StorageError(fmt::format("cannot write {}: {}", file.path.string(), errno_text()));
  }
}

}  // namespace ripstop
