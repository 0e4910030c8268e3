#include "launch/failure.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <string_view>

#include <fmt/format.h>

namespace ripstop::launch {
namespace {

/// How Gloo, NCCL, torch's store and RPC, and Ripstop say that a peer has gone.
constexpr auto kEchoes = std::to_array<std::string_view>({
    "Connection closed by peer",
    "Connection reset by peer",
    "Connection was likely closed",
    "Broken pipe",
    "Socket closed",
    "remote process exited",
    "ncclRemoteError",
    "eof (this error originated at tensorpipe",
    "died or left",
    "died, left or timed out",
    "died, exited or shut down",
    "so the ranks cannot meet",
    "and the rendezvous with it",
});

constexpr int kCannotStart = 127;

}  // namespace

Failure Failure::of(const std::string& who, const Raised& raised) {
  const bool is_echo = std::ranges::any_of(kEchoes, [&](std::string_view words) {
    return raised.traceback.find(words) != std::string::npos;
  });
  return {is_echo ? Kind::kEcho : Kind::kOwn, who + " failed", raised.traceback};
}

Failure Failure::of(const std::string& who, const Exited& exited) {
  if (!exited.problem.empty()) {
    return {Kind::kOwn, fmt::format("{}: {}", who, exited.problem), {}, kCannotStart};
  }
  if (exited.signal == 0) {
    return {
        Kind::kOwn, fmt::format("{} exited with status {}", who, exited.status), {}, exited.status};
  }
  const bool from_outside = exited.signal == SIGKILL || exited.signal == SIGTERM ||
                            exited.signal == SIGINT || exited.signal == SIGHUP;
  return {from_outside ? Kind::kKilled : Kind::kOwn,
          fmt::format("{} was killed by {}", who, signal_name(exited.signal)),
          {},
          128 + exited.signal};
}

std::string Failure::report() const {
  if (traceback.empty()) return summary + ".";
  return summary + ":\n" + traceback.substr(0, traceback.find_last_not_of('\n') + 1);
}

const Failure& first_cause(std::span<const Failure> failures) {
  return *std::ranges::min_element(failures, {}, &Failure::kind);
}

std::string signal_name(int number) {
  const char* name = ::sigabbrev_np(number);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", number);
}

}  // namespace ripstop::launch
