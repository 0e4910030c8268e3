// The I/O around the Dispatcher: one port, a spool, and a thread that checks and reduces updates.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "net/address.h"
#include "net/event_loop.h"

namespace ripstop::federated {

struct HubOptions {
  std::filesystem::path home;
  /// HOST:PORT. Without it, loopback, and the last port if that is free.
  std::optional<std::string> listen;
  std::function<void(const std::string&)> say;
};

class HubServer {
 public:
  /// Throws Error if the port or the folder is taken.
  HubServer(EventLoop& loop, HubOptions options);
  ~HubServer();

  [[nodiscard]] Address address() const;
  /// Hangs up on the members that are no longer in the registry.
  void expel_revoked();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Serves until SIGINT or SIGTERM. SIGUSR1 says that a member has been revoked.
void run_hub(const HubOptions& options, const std::function<void(const Address&)>& ready);

/// Ends the hub of this home, and waits for that. Returns whether one was running.
bool stop_hub(const std::filesystem::path& home);

}  // namespace ripstop::federated
