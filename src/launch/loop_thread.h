#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>

#include "net/event_loop.h"

namespace ripstop::launch {

/// Runs a loop, for as long as it lives, on a thread that takes no signals.
class LoopThread {
 public:
  explicit LoopThread(EventLoop& loop) : loop_(loop), thread_([this] { run(); }) {}
  LoopThread(const LoopThread&) = delete;
  LoopThread& operator=(const LoopThread&) = delete;

  ~LoopThread() {
    // Two turns, so that what was posted before can also send.
    loop_.post([this] { loop_.post([this] { loop_.stop(); }); });
    thread_.join();
  }

 private:
  void run() {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
    loop_.run();
  }

  EventLoop& loop_;
  std::thread thread_;
};

}  // namespace ripstop::launch
