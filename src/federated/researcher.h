#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "federated/profile.h"
#include "federated/uplink.h"

namespace ripstop::federated {

/// A researcher's requests to its hub. It has no thread: the link is served only during a request,
/// and is dialled again if it has lapsed in between.
class Researcher {
 public:
  struct Observer {
    /// Each `progress` message, and a `notice` when the hub is lost.
    std::function<void(const json::object&)> hear;
    /// Called now and then. What it or `hear` throws cancels the request, and passes through.
    std::function<void()> check_in;
  };

  /// Files that arrive go to `spool`, which must outlive this and may be null.
  Researcher(const std::filesystem::path& home, const std::string& name, const Spool* spool);

  /// Sends `head` with the ids of `parts`, and those files that the hub lacks, and returns the
  /// outcome. If the hub is lost, it asks again once that is back. Throws Error if the hub refuses
  /// the researcher, cannot be reached at first, or stays away for longer than `patience`.
  Message request(json::object head, const Files& parts, std::chrono::duration<double> patience,
                  const Observer& observer);

 private:
  using Clock = std::chrono::steady_clock;

  struct Request {
    json::object head;
    const Files& parts;
    const Observer& observer;
    std::optional<Message> outcome;
    std::optional<Clock::time_point> lost_at;
    std::string loss;
    std::exception_ptr failure;
  };

  void connect();
  void opened();
  void receive(Message message);
  void closed(const WebSocket::Closure& closure);
  /// Keeps what `action` throws away from the link's own code.
  void attempt(const std::function<void()>& action);
  void cancel(const json::object& head);

  EventLoop loop_;
  Profile profile_;
  const Spool* spool_;
  std::optional<Uplink> uplink_;
  bool ever_online_ = false;
  std::optional<Request> request_;
};

}  // namespace ripstop::federated
