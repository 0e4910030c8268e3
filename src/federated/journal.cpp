#include "federated/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "base/file_system.h"
#include "cluster/control.h"
#include "federated/message.h"
#include "federated/method.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

namespace fs = std::filesystem;

Record record_of(const fs::path& folder, std::uint64_t number) {
  return {folder / "rounds" / fmt::format("{:06}.json", number), "round"};
}

Fd claim_experiment(const fs::path& folder) {
  if (Fd lock = try_lock_run_folder(folder)) return lock;
  throw StorageError(
      fmt::format("process {} is already running in {}. Wait for it, or give another dir.",
                  lock_holder_of(folder).value_or(0), folder.string()));
}

void link_or_copy(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::remove(to, error);
  fs::create_hard_link(from, to, error);
  if (error) fs::copy_file(from, to, error);
  if (error) throw StorageError(fmt::format("cannot write {}: {}", to.string(), error.message()));
}

/// The object at `key`, or an empty one: replies come from other sites.
json::object inner(const json::value& value, std::string_view key) {
  const json::value* found = value.is_object() ? value.get_object().if_contains(key) : nullptr;
  return found != nullptr && found->is_object() ? found->get_object() : json::object();
}

json::object pool_held_out(const json::object& replies, std::string_view when) {
  std::map<std::string, std::pair<double, double>> sums;
  double samples = 0;
  for (const auto& reply : replies) {
    const json::object own = inner(reply.value(), when);
    const double weight = number_at(own, "samples");
    if (!(weight > 0 && weight < 1e15)) continue;
    samples += weight;
    const json::object metrics = inner(own, "metrics");
    for (const auto& metric : metrics) {
      auto& [sum, total] = sums[metric.key()];
      sum += weight * number_at(metrics, metric.key());
      total += weight;
    }
  }
  json::object means;
  for (const auto& [name, sum] : sums) means[name] = sum.first / sum.second;
  return {{"samples", static_cast<std::uint64_t>(samples)}, {"metrics", means}};
}

}  // namespace

std::optional<std::uint64_t> last_round(const fs::path& folder) {
  std::optional<std::uint64_t> last;
  std::error_code missing;
  for (const fs::path& path : fs::directory_iterator(folder / "rounds", missing)) {
    const std::string name = path.filename();
    std::uint64_t number = 0;
    const char* rest = std::from_chars(name.data(), name.data() + name.size(), number).ptr;
    if (std::string_view(rest) == ".json") last = std::max(last.value_or(0), number);
  }
  return last;
}

json::object read_round(const fs::path& folder, std::uint64_t number) {
  const Record record = record_of(folder, number);
  if (!record.exists()) {
    throw StorageError(fmt::format("{} has no record of round {}.", folder.string(), number));
  }
  return record.read();
}

Files parts_after(const fs::path& folder, std::uint64_t number) {
  Files parts;
  for (const auto& part : inner(read_round(folder, number), "parts")) {
    const fs::path path = fs::absolute(folder) / "rounds" / string_of(member(part.value(), "file"));
    const Blob blob = parts[part.key()] = existing_file(path, count_of(member(part.value(), "id")));
    if (blob->size != count_of(member(part.value(), "bytes"))) {
      throw StorageError(fmt::format("{} is damaged: its size has changed.", path.string()));
    }
  }
  return parts;
}

void copy_rounds(const fs::path& from, const fs::path& to) {
  const fs::path partial = to / "rounds.partial";
  make_directories(partial);
  std::error_code missing;
  for (const fs::path& path : fs::directory_iterator(from / "rounds", missing)) {
    link_or_copy(path, partial / path.filename());
  }
  FileSystem().rename(partial, to / "rounds");
}

json::object pool_replies(const json::object& replies) {
  double samples = 0;
  double loss = 0;
  double told = 0;  // The samples of the nodes that tell their loss.
  std::uint64_t nodes = 0;
  for (const auto& item : replies) {
    const json::object& reply = object_of(item.value());
    if (reply.contains("error")) continue;
    ++nodes;
    if (!reply.contains("samples")) continue;
    const auto own = static_cast<double>(count_of(reply.at("samples")));
    samples += own;
    if (!reply.contains("loss")) continue;
    told += own;
    loss += own * number_at(reply, "loss");
  }
  return {{"nodes", nodes},
          {"samples", static_cast<std::uint64_t>(samples)},
          {"loss", loss / told},
          {"before", pool_held_out(replies, "before")},
          {"after", pool_held_out(replies, "after")}};
}

Journal::Journal(const fs::path& folder, std::uint64_t nodes, bool tensorboard)
    : folder_(fs::absolute(folder)),
      lock_(claim_experiment(folder)),
      spool_(folder_ / "spool"),
      events_(folder_),
      last_(last_round(folder_)) {
  make_directories(folder_ / "rounds");
  if (tensorboard) tensorboard_.emplace(folder_);
  log("start",
      {{"version", kEventsVersion}, {"pid", ::getpid()}, {"workers", nodes}, {"federated", true}});
  if (last_ > 0) log("resume", {{"step", *last_}});
}

void Journal::begin(json::object record, const Files& parts) {
  if (last_ > 0) throw UsageError(fmt::format("{} already has rounds.", folder_.string()));
  last_.reset();
  commit(std::move(record), parts, false);
}

void Journal::commit(json::object record, const Files& changed, bool history) {
  const std::uint64_t number = last_ ? *last_ + 1 : 0;
  const json::object before = last_ ? inner(read_round(folder_, *last_), "parts") : json::object();
  json::object parts = before;
  FileSystem disk;
  for (const auto& [part, blob] : changed) {
    // The names come from the hub.
    if (!is_name(part.starts_with(control_part_of("")) ? part.substr(part.find('.') + 1) : part)) {
      throw FormatError("a part of the round's result has a malformed name");
    }
    const std::string name = fmt::format("{:06}.{}.safetensors", number, part);
    if (::fsync(open_file(blob->path, O_RDONLY).get()) < 0) {
      throw StorageError(fmt::format("cannot write {}: {}", blob->path.string(), errno_text()));
    }
    disk.rename(blob->path, folder_ / "rounds" / name);
    parts[part] = json::object{{"file", name}, {"id", blob->id}, {"bytes", blob->size}};
  }
  disk.sync_directory(folder_ / "rounds");
  // Before the commit: a round that is logged twice counts as replayed, but a gap would stay.
  if (last_) log_round(inner(record, "replies"));
  record["parts"] = std::move(parts);
  record_of(folder_, number).write(record);
  last_ = number;
  for (const auto& part : before) {
    if (!changed.contains(part.key()) || (history && part.key() == kModelPart)) continue;
    disk.remove(folder_ / "rounds" / string_of(member(part.value(), "file")));
  }
}

void Journal::log_round(const json::object& replies) {
  if (number_at(pool_held_out(replies, "before"), "samples") > 0) {
    log_evaluation(replies);
  } else {
    warn_of_failures(replies);
  }
  const json::object pooled = pool_replies(replies);
  json::object metrics;
  for (const auto& metric : inner(pooled.at("after"), "metrics")) {
    metrics[fmt::format("held-out {}", metric.key())] = metric.value();
  }
  for (const auto& item : replies) {
    const json::object& reply = object_of(item.value());
    for (const std::string_view key : {"loss", "epsilon"}) {
      if (reply.contains(key))
        metrics[fmt::format("{}/{}", key, item.key())] = number_at(reply, key);
    }
  }
  log("step", {{"step", *last_},
               {"epoch", *last_},
               {"loss", pooled.at("loss")},
               {"workers", pooled.at("nodes")},
               {"samples", pooled.at("samples")},
               {"metrics", metrics}});
}

void Journal::log_evaluation(const json::object& replies) {
  warn_of_failures(replies);
  json::object fields = pool_held_out(replies, "before");
  for (const auto& reply : replies) {
    const json::object own = inner(inner(reply.value(), "before"), "metrics");
    for (const auto& metric : own) {
      section(fields, "metrics")[fmt::format("{}/{}", metric.key(), reply.key())] =
          number_at(own, metric.key());
    }
  }
  fields["step"] = fields["epoch"] = last_.value_or(0);
  log("eval", fields);
}

void Journal::warn_of_failures(const json::object& replies) {
  for (const auto& reply : replies) {
    const std::string_view error = text_at(object_of(reply.value()), "error");
    if (error.empty()) continue;
    log("warning", {{"message", fmt::format("node {} was left out: {}", reply.key(), error)}});
  }
}

void Journal::end(std::string_view event, const std::string& message) {
  if (event == "done" && last_) {
    const fs::path partial = folder_ / "final.safetensors.partial";
    link_or_copy(parts_after(folder_, *last_).at(kModelPart)->path, partial);
    FileSystem disk;
    disk.rename(partial, folder_ / "final.safetensors");
    disk.remove(partial);  // Renaming does nothing if both are links to one file.
  }
  log(event, {{"message", message}});
  lock_ = {};
}

void Journal::log(std::string_view event, const json::object& fields) {
  const std::string line = event_line(time_ = time_after(time_), event, fields);
  events_.append(line);
  if (!tensorboard_) return;
  if (const auto warning = tensorboard_->take(line)) log("warning", {{"message", *warning}});
}

}  // namespace ripstop::federated
