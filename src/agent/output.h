#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "net/event_loop.h"

namespace ripstop {

/// Copies what a process writes to one pipe into its log, if it has one, and shows it in whole
/// lines so that the output of several workers does not mix within a line.
class OutputPump {
 public:
  using Show = std::function<void(std::string_view lines)>;

  OutputPump(EventLoop& loop, Fd pipe, std::filesystem::path log, Show show);
  OutputPump(const OutputPump&) = delete;
  OutputPump& operator=(const OutputPump&) = delete;

  /// Shows all that has been written, ending an unfinished line.
  void drain();

 private:
  bool read_some();

  Fd pipe_;
  std::filesystem::path log_path_;
  Fd log_;
  Show show_;
  std::string unfinished_;
  EventLoop::Watch watch_;
};

}  // namespace ripstop
