#include "launch/console.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>

#include "base/fd.h"

namespace ripstop::launch {

void show(const Output& output) {
  Fd stream(output.is_error_stream ? STDERR_FILENO : STDOUT_FILENO);
  std::span<const std::byte> rest = bytes_of(output.lines);
  // An ssh that shares the stream makes it non-blocking for all.
  while (!(rest = rest.subspan(write_fully(stream, rest))).empty() && errno == EAGAIN) {
    pollfd request{.fd = stream.get(), .events = POLLOUT, .revents = 0};
    ::poll(&request, 1, -1);
  }
  stream.release();
}

void say(const std::string& text) {
  show({"ripstop: " + text + "\n", true});
}

}  // namespace ripstop::launch
