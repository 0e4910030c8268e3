#include "net/event_loop.h"

#include <fcntl.h>

#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/fd.h"

namespace ripstop {
namespace {

namespace asio = boost::asio;
using Descriptor = asio::posix::stream_descriptor;

/// Waits on `source` again and again, for as long as somebody owns the Repeater.
template <class Source, class Wait, class Callback>
struct Repeater {
  Source source;
  Wait wait;
  Callback callback;

  static void arm(const std::shared_ptr<Repeater>& self) {
    self->wait(self->source, [weak = std::weak_ptr(self)](const boost::system::error_code& error,
                                                          auto... arguments) {
      // The lock keeps the callback alive while it runs, even if it drops its own Watch.
      if (const auto alive = weak.lock(); alive && !error) alive->callback(arguments...);
      if (const auto alive = weak.lock(); alive && !error) arm(alive);
    });
  }
};

template <class Source, class Wait, class Callback>
EventLoop::Watch repeat(Source source, Wait wait, Callback callback) {
  using Type = Repeater<Source, Wait, Callback>;
  auto repeater = std::make_shared<Type>(Type{std::move(source), wait, std::move(callback)});
  Type::arm(repeater);
  return repeater;
}

EventLoop::Watch watch(asio::io_context& context, int fd, Descriptor::wait_type readiness,
                       std::function<void()> callback) {
  // Asio closes what it is given, and takes each descriptor only once.
  Descriptor copy(context, check_system(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "watch a descriptor"));
  const auto wait = [readiness](Descriptor& source, auto handler) {
    source.async_wait(readiness, std::move(handler));
  };
  return repeat(std::move(copy), wait, std::move(callback));
}

}  // namespace

struct EventLoop::Impl {
  asio::io_context context{1};
};

EventLoop::EventLoop() : impl_(std::make_unique<Impl>()) {}

EventLoop::~EventLoop() = default;

void EventLoop::run() {
  const auto guard = asio::make_work_guard(impl_->context);
  impl_->context.restart();
  impl_->context.run();
}

void EventLoop::stop() {
  impl_->context.stop();
}

void EventLoop::post(std::function<void()> callback) {
  asio::post(impl_->context, std::move(callback));
}

asio::io_context& EventLoop::context() {
  return impl_->context;
}

EventLoop::Watch EventLoop::soon(std::function<void()> callback) {
  auto owned = std::make_shared<std::function<void()>>(std::move(callback));
  post([weak = std::weak_ptr(owned)] {
    if (const auto alive = weak.lock()) (*alive)();
  });
  return owned;
}

EventLoop::Watch EventLoop::when_readable(int fd, std::function<void()> callback) {
  return watch(impl_->context, fd, Descriptor::wait_read, std::move(callback));
}

EventLoop::Watch EventLoop::when_writable(int fd, std::function<void()> callback) {
  return watch(impl_->context, fd, Descriptor::wait_write, std::move(callback));
}

EventLoop::Watch EventLoop::every(std::chrono::milliseconds period,
                                  std::function<void()> callback) {
  const auto wait = [period](asio::steady_timer& timer, auto handler) {
    timer.expires_after(period);
    timer.async_wait(std::move(handler));
  };
  return repeat(asio::steady_timer(impl_->context), wait, std::move(callback));
}

EventLoop::Watch EventLoop::on_signals(std::initializer_list<int> signals,
                                       std::function<void(int)> callback) {
  auto set = std::make_unique<asio::signal_set>(impl_->context);
  for (const int signal : signals) set->add(signal);
  const auto wait = [](auto& source, auto handler) { source->async_wait(std::move(handler)); };
  return repeat(std::move(set), wait, std::move(callback));
}

}  // namespace ripstop
