// Boost.Asio's loop behind a small interface, which keeps Asio out of every header.
#pragma once

#include <chrono>
#include <functional>
#include <initializer_list>
#include <memory>

namespace boost::asio {
class io_context;  // NOLINT(readability-identifier-naming)
}

namespace ripstop {

/// Callbacks run on the thread in `run`. Only `post` may be called from another.
class EventLoop {
 public:
  /// Cancels its callback when dropped, which is allowed from inside that callback. It must be
  /// dropped before the loop, and before the descriptor that it watches is closed.
  using Watch = std::shared_ptr<void>;

  EventLoop();
  ~EventLoop();

  /// Runs until `stop`. An exception in a callback passes through.
  void run();
  void stop();
  void post(std::function<void()> callback);
  /// For Boost.Beast, in websocket.cpp.
  boost::asio::io_context& context();

  /// As `post`, unless it is dropped first.
  [[nodiscard]] Watch soon(std::function<void()> callback);
  [[nodiscard]] Watch when_readable(int fd, std::function<void()> callback);
  [[nodiscard]] Watch when_writable(int fd, std::function<void()> callback);
  [[nodiscard]] Watch every(std::chrono::milliseconds period, std::function<void()> callback);
  [[nodiscard]] Watch on_signals(std::initializer_list<int> signals,
                                 std::function<void(int)> callback);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ripstop
