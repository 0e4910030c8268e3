#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "cluster/peer.h"
#include "launch/loop_thread.h"
#include "launch/messages.h"

namespace ripstop::launch {

/// A rank's link to the rendezvous. Thread-safe. A thread of its own sends the heartbeats.
class Guest {
 public:
  struct Seat {
    Place place;
    std::string ip;  ///< At which the other ranks reach this one.
  };

  /// Calls HOST:PORT. `interrupt` runs now and then in waits, and may throw.
  Guest(const std::string& endpoint, const std::string& token, std::function<void()> interrupt);

  /// Leaves the present generation, and waits for a seat in the next. Throws JobFailed or
  /// Dismissed; or plain Error if nobody with this token has ever answered.
  Seat meet(const Arrive& request);

  /// The generation's store. `get` waits, and throws JobFailed once a rank has left.
  void set(const std::string& key, const std::string& value);
  std::string get(const std::string& key, Millis timeout);

  // For an elastic job.
  void report_synced() { send(Synced{}); }
  [[nodiscard]] bool roster_changed();
  /// Why this generation's collectives may never end, or empty.
  [[nodiscard]] std::string alarm();

 private:
  struct Generation {
    std::map<std::string, std::string> store;
    std::string broken;
    std::string alarm;
    bool changed = false;
  };

  void send(const ToServer& message);
  void receive(const std::string& frame);
  void lose(const Peer::Loss& loss);
  bool wait(std::unique_lock<std::mutex>& lock, std::optional<Millis> timeout,
            const std::function<bool()>& done);

  std::string endpoint_;
  std::function<void()> interrupt_;

  std::mutex mutex_;  ///< For the members down to the loop.
  std::condition_variable news_;
  std::optional<ToClient> answer_;
  Generation generation_;
  std::string ip_;  ///< Empty until the first answer.
  std::string lost_;

  EventLoop loop_;
  Credentials credentials_;
  Peer peer_;
  EventLoop::Watch beats_;
  LoopThread thread_;
};

}  // namespace ripstop::launch
