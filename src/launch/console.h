// The launcher's own standard output and error.
#pragma once

#include <unistd.h>

#include <string>

#include "base/fd.h"
#include "launch/messages.h"

namespace ripstop::launch {

/// A stream that has closed does not end the job.
inline void show(const Output& output) {
  Fd stream(output.is_error_stream ? STDERR_FILENO : STDOUT_FILENO);
  write_fully(stream, bytes_of(output.lines));
  stream.release();
}

inline void say(const std::string& text) {
  show({"ripstop: " + text + "\n", true});
}

}  // namespace ripstop::launch
