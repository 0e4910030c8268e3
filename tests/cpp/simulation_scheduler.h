// Simulated time, chance and processes. Only one thread ever runs, so a seed decides everything.
#pragma once

#include <semaphore.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <thread>
#include <utility>

#include "base/hash.h"
#include "coordinator/settings.h"

namespace ripstop::simulation {

/// Random choices that are the same with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : state_(mix(seed)) {}

  std::uint64_t roll() { return state_ = mix(state_); }
  std::uint32_t between(std::uint32_t least, std::uint32_t most) {
    return least + static_cast<std::uint32_t>(roll() % (most - least + 1));
  }
  bool one_in(std::uint32_t count) { return roll() % count == 0; }
  Millis up_to(Millis most) { return Millis(between(0, static_cast<std::uint32_t>(most.count()))); }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[roll() % choices.size()];
  }

 private:
  std::uint64_t state_;
};

/// Runs actions in order of their time, and within one time in the order given.
class Scheduler {
 public:
  [[nodiscard]] Millis now() const { return now_; }
  void at(Millis time, std::function<void()> action) { agenda_.emplace(time, std::move(action)); }
  void after(Millis delay, std::function<void()> action) { at(now_ + delay, std::move(action)); }

  /// There must be an action.
  void run_next() {
    const auto next = agenda_.extract(agenda_.begin());
    now_ = next.key();
    next.mapped()();
  }

 private:
  Millis now_{0};
  std::multimap<Millis, std::function<void()>> agenda_;
};

/// A thread that runs only while it holds the baton, which it takes from the caller of `resume`.
class Fiber {
 public:
  /// Unwinds a killed fiber. It is no std::exception, so that scripts do not catch it.
  struct Killed {};

  explicit Fiber(std::function<void()> body) : thread_(&Fiber::run, this, std::move(body)) {}
  ~Fiber() {
    killed_ = true;
    resume();
    thread_.join();
  }

  /// Runs the fiber until it yields or ends.
  void resume() {
    if (ended_) return;
    to_fiber_.pass();
    to_caller_.await();
  }

  /// For the fiber itself.
  void yield() {
    to_caller_.pass();
    to_fiber_.await();
    if (killed_) throw Killed{};  // NOLINT(bugprone-std-exception-baseclass)
  }

 private:
  // The std::binary_semaphore of GCC 12 can lose a wake-up.
  class Baton {
   public:
    Baton() { ::sem_init(&semaphore_, 0, 0); }
    Baton(const Baton&) = delete;
    Baton& operator=(const Baton&) = delete;
    ~Baton() { ::sem_destroy(&semaphore_); }

    void pass() { ::sem_post(&semaphore_); }
    void await() {
      while (::sem_wait(&semaphore_) != 0) {
      }
    }

   private:
    sem_t semaphore_{};
  };

  void run(const std::function<void()>& body) {
    to_fiber_.await();
    try {
      if (!killed_) body();
      ended_ = true;
    } catch (const Killed&) {
      ended_ = true;
    }
    to_caller_.pass();
  }

  Baton to_fiber_;
  Baton to_caller_;
  bool killed_ = false;
  bool ended_ = false;
  std::thread thread_;
};

}  // namespace ripstop::simulation
