// A simulated worker process: the real Worker and Jobs on a fiber, with a link that takes time.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "simulation_host.h"

namespace ripstop::simulation {

class Process : private Surroundings {
 public:
  /// A message, and the buffers that it names.
  struct Delivery {
    ToWorker message;
    Copies buffers;
  };

  Process(Run& run, Host& host, WorkerId id);

  /// Sends it a message, which arrives after the earlier ones.
  void deliver(Delivery delivery);
  /// Does what a worker's heartbeat thread does.
  void beat();
  void kill();
  void freeze();
  void ask_to_leave() { wants_to_leave_ = true; }

  [[nodiscard]] bool alive() const { return alive_; }
  /// Whether it has given any cause for an eviction.
  [[nodiscard]] bool stalled() const { return stalled_; }

 private:
  class SimulatedLink;
  class SimulatedTransport;

  void work() override;
  void compute(std::uint32_t call, std::uint32_t engine) override;
  void end(std::uint64_t digest, bool as_leader) override;

  void main();
  void exit(Exit exit);
  void wake();
  void sleep(Millis duration);
  void tempt_fate(std::uint32_t likelihood = 1);
  void send(const ToCoordinator& message, std::shared_ptr<Bytes> attached = nullptr);
  void post(std::function<void()> arrival);
  ToWorker receive();

  Run& run_;
  Host& host_;
  Dice& dice_;
  Scheduler& scheduler_;
  WorkerId id_;
  Millis pace_;  // The most that a micro-batch takes.

  Welcome welcome_;
  bool leader_ = false;
  bool wants_to_leave_ = false;
  std::deque<Delivery> inbox_;
  Delivery received_;
  bool awaits_message_ = false;
  Millis last_arrival_{0};
  Millis last_sent_arrival_{0};

  bool alive_ = true;
  bool stalled_ = false;
  Millis frozen_until_{0};
  std::optional<Fiber> fiber_;
};

}  // namespace ripstop::simulation
