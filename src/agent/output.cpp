#include "agent/output.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

namespace ripstop {
namespace {

constexpr std::size_t kChunkBytes = 65536;  // All that a pipe holds by default.

}  // namespace

OutputPump::OutputPump(EventLoop& loop, Fd pipe, std::filesystem::path log, Show show)
    : pipe_(std::move(pipe)), log_path_(std::move(log)), show_(std::move(show)) {
  ::fcntl(pipe_.get(), F_SETFL, O_NONBLOCK);
  watch_ = loop.when_readable(pipe_.get(), [this] { read_some(); });
}

bool OutputPump::read_some() {
  std::array<char, kChunkBytes> chunk;
  const ssize_t count = ::read(pipe_.get(), chunk.data(), chunk.size());
  if (count == 0) watch_.reset();
  if (count <= 0) return false;
  const std::string_view text(chunk.data(), static_cast<std::size_t>(count));

  // A log that cannot be written must not end the job. The event log reports a full disk.
  if (!log_ && !log_path_.empty()) {
    log_ = Fd(::open(log_path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  }
  if (log_) write_fully(log_, bytes_of(text));

  unfinished_ += text;
  std::size_t whole = unfinished_.find_last_of("\r\n") + 1;
  if (unfinished_.size() - whole > kChunkBytes) whole = unfinished_.size();
  if (whole > 0) show_(std::string_view(unfinished_).substr(0, whole));
  unfinished_.erase(0, whole);
  return true;
}

void OutputPump::drain() {
  // Bounded, because a stray descendant of the process may still be writing.
  for (int chunks = 0; chunks < 16 && read_some(); ++chunks) {
  }
  if (!unfinished_.empty()) show_(std::exchange(unfinished_, {}) + "\n");
}

}  // namespace ripstop
