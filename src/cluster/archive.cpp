#include "cluster/archive.h"

#include <fcntl.h>

#include <algorithm>

#include <fmt/format.h>

#include "checkpoint/background_writer.h"
#include "checkpoint/state_file.h"
#include "cluster/event_log.h"
#include "cluster/folder_lock.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr Millis kClaimPause{250};
/// At the job's end, for a writer that has left it, and for one that has not.
constexpr Millis kTimeToLetGo{5'000};
constexpr Millis kTimeToWrite{120'000};

}  // namespace

struct Archive::Folder {
  Folder(const fs::path& path, Fd lock, std::size_t keep)
      : path(path),
        lock(std::move(lock)),
        store(disk, path / kCheckpointsFolderName, keep),
        recovery(store.recover()),
        log(path),
        writer(disk, store) {}

  fs::path path;
  Fd lock;
  FileSystem disk;
  CheckpointStore store;
  CheckpointStore::Recovery recovery;
  EventLog log;
  BackgroundWriter writer;
};

Archive::Archive(EventLoop& loop, const RunSettings& settings, Notify notify)
    : loop_(loop),
      notify_(std::move(notify)),
      named_(settings.directory),
      // The script may change its working directory under a host in its own process.
      directory_(fs::absolute(settings.directory)),
      keep_(settings.keep_checkpoints) {
  make_directories(named_);
}

Archive::~Archive() = default;

CheckpointStore::Recovery Archive::claim() {
  folder_ = std::make_unique<Folder>(directory_, lock_run_folder(named_), keep_);
  newest_ = folder_->recovery.manifest;
  newest_is_safe_ = true;
  if (newest_) saved_step_ = newest_->step();
  return folder_->recovery;
}

void Archive::follow(HostsFile hosts) {
  hosts_ = std::move(hosts);
  next_claim_ = {};
  if (folder_) write_hosts();
}

bool Archive::orphaned() const {
  const std::vector<Card>& hosts = hosts_.value().hosts;
  return std::ranges::find(hosts, read_hosts_file(directory_).writer, &Card::id) == hosts.end();
}

void Archive::tick() {
  if (claiming_.valid()) {
    if (claiming_.wait_for(Millis(0)) == std::future_status::ready) finish_claim();
  } else if (!folder_ && hosts_ && !unusable_ && Clock::now() >= next_claim_) {
    const bool may_be_free = orphaned();
    next_claim_ = may_be_free ? Clock::now() + kClaimPause : Clock::time_point::max();
    if (may_be_free) begin_claim(directory_);
  }
}

void Archive::begin_claim(const fs::path& directory, Fd lock) {
  // Verifying a checkpoint may take longer than a host may be silent.
  claiming_ =
      std::async(std::launch::async, [directory, keep = keep_, lock = std::move(lock)]() mutable {
        if (!lock) lock = try_lock_run_folder(directory);
        return lock ? std::make_unique<Folder>(directory, std::move(lock), keep) : nullptr;
      });
}

void Archive::finish_claim() {
  std::unique_ptr<Folder> folder;
  try {
    folder = claiming_.get();
    if (!folder) return;
    if (const auto& found = folder->recovery.manifest; found && found->id != hosts_.value().job) {
      throw StorageError(fmt::format("{} holds another job's checkpoints", folder->path.string()));
    }
  } catch (const Error& error) {
    unusable_ = error.what();
    warn(fmt::format("this host saves nothing: {}.", *unusable_));
    return;
  }
  folder_ = std::move(folder);
  const double written_until = last_event_time(folder_->path);
  for (const std::string& line : std::exchange(lines_, {})) {
    if (time_of(line) > written_until) append(line);
  }
  write_hosts();
  for (const auto& [path, content] : exports_) write_export(path);
  if (!newest_) return;
  const std::optional<Manifest>& found = folder_->recovery.manifest;
  std::erase_if(files_, [&](const auto& file) {
    return found && found->shares_file(newest_.value(), file.first);
  });
  if (!files_.empty() || !found || found->number != newest_->number) write_checkpoint([] {});
}

void Archive::append(const std::string& line) {
  if (folder_) {
    const bool troubled = folder_->log.trouble().has_value();
    folder_->log.append(line);
    if (const auto trouble = folder_->log.trouble(); trouble && !troubled) {
      warn(*trouble + ". Events are kept in memory until there is room.");
    }
  } else if (!is_local_event(line)) {
    line_bytes_ += lines_.emplace_back(line).size();
    for (; line_bytes_ > EventLog::kMostUnwrittenBytes; lines_.pop_front()) {
      line_bytes_ -= lines_.front().size();
    }
  }
}

std::string Archive::events_after(double time) const {
  std::string text = read_events_after(directory_, time);
  const double written_until = std::max(time, last_time_in(text));
  for (const std::string& line : lines_) {
    if (time_of(line) > written_until) (text += line) += '\n';
  }
  return text;
}

void Archive::save(const Manifest& manifest, std::map<CheckpointNumber, Fd> files,
                   const std::function<void()>& done) {
  finish_joining();
  newest_ = manifest;
  files.merge(files_);
  files_ = std::move(files);
  const std::set<CheckpointNumber> needed = manifest.files();
  std::erase_if(files_, [&](const auto& file) { return !needed.contains(file.first); });
  if (folder_) {
    write_checkpoint(done);
  } else {
    saved_step_ = manifest.step();
    done();
  }
}

void Archive::save_parts(const Manifest& manifest, std::vector<Fd> parts,
                         const std::function<void()>& done) {
  finish_joining();
  if (parts.size() == 1) {
    std::map<CheckpointNumber, Fd> files;
    files[manifest.number] = std::move(parts.front());
    save(manifest, std::move(files), done);
    return;
  }
  const auto finish_if_due = [this, number = manifest.number] {
    if (joining_ && joining_->manifest.number == number) finish_joining();
  };
  auto join = [this, finish_if_due, parts = std::move(parts)]() mutable {
    // Also after an exception, which the loop then gets.
    const std::shared_ptr<void> notice(nullptr, [&](void*) { loop_.post(finish_if_due); });
    return join_files(std::exchange(parts, {}));
  };
  joining_ = {manifest, done, std::async(std::launch::async, std::move(join))};
}

void Archive::finish_joining() {
  std::optional<Joining> joining = std::exchange(joining_, std::nullopt);
  if (!joining) return;
  std::map<CheckpointNumber, Fd> files;
  files[joining->manifest.number] = joining->file.get();
  // Whoever has asked for the file may be in the middle of something.
  save(joining->manifest, std::move(files), [this, done = joining->done] { loop_.post(done); });
}

void Archive::write_checkpoint(const std::function<void()>& done) {
  newest_is_safe_ = false;
  const Manifest& manifest = newest_.value();
  folder_->writer.save(manifest, std::exchange(files_, {}),
                       later([this, manifest, done](const std::optional<std::string>& error) {
                         if (error) {
                           warn(fmt::format(
                               "the checkpoint of step {} is not saved: {}. Make room or repair "
                               "the disk; the next checkpoint tries again.",
                               manifest.step(), *error));
                         } else {
                           note_saved(manifest);
                         }
                         done();
                       }));
}

void Archive::note_saved(const Manifest& manifest) {
  newest_is_safe_ = manifest.number == newest_.value().number;
  saved_step_ = manifest.step();
  if (!manifest.holds_state()) return;
  const fs::path path = folder_->store.manifest_path(manifest.number);
  notify_({"checkpoint",
           {{"step", manifest.step()}, {"path", path.lexically_relative(folder_->path).string()}}});
}

Fd Archive::open(CheckpointNumber number) {
  finish_joining();
  return folder_ ? folder_->writer.open(number) : files_.at(number).duplicate();
}

void Archive::export_file(const std::string& path, Fd content) {
  const fs::path normal = fs::path(path).lexically_normal();
  if (normal.is_absolute() || normal.empty() || *normal.begin() == "..") {
    throw FormatError(fmt::format("\"{}\" is not a path within the run folder", path));
  }
  exports_[path] = std::make_shared<Fd>(std::move(content));
  if (folder_) write_export(path);
}

void Archive::write_export(const std::string& path) {
  const std::shared_ptr<Fd> content = exports_.at(path);
  folder_->writer.save_as(folder_->path / path, content->duplicate(),
                          later([this, path, content](const std::optional<std::string>& error) {
                            const auto newest = exports_.find(path);
                            if (!error && newest != exports_.end() && newest->second == content)
                              exports_.erase(newest);
                            export_errors_[path] = error;
                            if (error) warn(*error);
                          }));
}

Fd Archive::open_export(const std::string& path) const {
  const auto unwritten = exports_.find(path);
  if (unwritten != exports_.end()) return unwritten->second->duplicate();
  return Fd(::open((directory_ / path).c_str(), O_RDONLY | O_CLOEXEC));
}

void Archive::write_hosts() {
  folder_->writer.save_as(folder_->path / kHostsFileName,
                          memory_file_of(write_hosts_file(hosts_.value())),
                          [](const std::optional<std::string>& /*it is only a hint*/) {});
}

void Archive::close(bool job_is_over, const Closed& closed) {
  finish_joining();
  if (claiming_.valid()) finish_claim();
  if (!job_is_over || folder_ || !hosts_) {
    flush(closed);
    return;
  }
  const auto deadline = Clock::now() + (orphaned() ? kTimeToLetGo : kTimeToWrite);
  closing_ = loop_.every(Millis(20), [this, closed, deadline] {
    if (!secure(Clock::now() > deadline)) return;
    flush(closed);
    closing_.reset();
  });
}

bool Archive::secure(bool waited_enough) {
  const auto written_in = [this](const fs::path& directory) {
    const std::optional<LastEvents> last = read_last_events(directory);
    return last && last->state != "interrupted" &&
           (lines_.empty() || last_event_time(directory) >= time_of(lines_.back()));
  };
  const auto settled_in = [&](const fs::path& directory) {
    if (unusable_ || written_in(directory)) return true;
    Fd lock = try_lock_run_folder(directory);
    if (!lock) return false;
    if (written_in(directory)) return true;  // By the host that has only just let go.
    begin_claim(directory, std::move(lock));
    finish_claim();
    return true;
  };
  try {
    if (settled_in(directory_)) return true;
    if (!waited_enough) return false;
    settled_in(directory_ / "rescue");
  } catch (const StorageError& error) {
    unusable_ = error.what();
    return true;
  }
  warn(fmt::format("a host that is out of reach still holds {}, so the results go to {}.",
                   named_.string(), (named_ / "rescue").string()));
  return true;
}

void Archive::release() {
  folder_.reset();
}

void Archive::flush(const Closed& closed) {
  if (!folder_) {
    closed(unusable_);
    return;
  }
  folder_->writer.flush(later([this, closed](std::optional<std::string> error) {
    if (newest_ && !newest_is_safe_ && !error) note_saved(*newest_);
    for (const auto& [path, export_error] : export_errors_) {
      if (!error) error = export_error;
    }
    closed(error);
  }));
}

void Archive::warn(const std::string& message) {
  notify_({"warning", {{"message", message}}});
}

Archive::Done Archive::later(Done callback) {
  return [this, callback = std::move(callback)](std::optional<std::string> error) {
    loop_.post([callback, error = std::move(error)] { callback(error); });
  };
}

}  // namespace ripstop
