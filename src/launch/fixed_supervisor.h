#pragma once

#include <vector>

#include "launch/supervisor.h"

namespace ripstop::launch {

/// A rank on every slot. When one fails, all stop, and perhaps all start again.
class FixedSupervisor : public Supervisor {
 public:
  FixedSupervisor(const Policy& policy, Hooks hooks) : Supervisor(policy, std::move(hooks)) {}

 private:
  enum class Phase : std::uint8_t {
    kGathering,  ///< Waiting for hosts.
    kRunning,
    kListening,  ///< Only echoes have come. Their cause should have the time to show itself.
    kStopping,
  };

  std::string admit(LinkId link, const Enlist& node) override;
  void finished(WorkerId worker) override;
  void failed(WorkerId worker, const Failure& failure) override;
  void report_failures() override;
  void review(Millis elapsed) override;

  void enter(Phase phase);
  void gather();
  void start_all();
  void stop_all();
  void wrap_up();

  Phase phase_ = Phase::kGathering;
  Millis in_phase_{0};
  std::vector<Failure> failures_;
  bool any_finished_ = false;
  bool has_newcomer_ = false;
  std::uint32_t restarts_ = 0;
  WorkerId last_worker_ = 0;
};

}  // namespace ripstop::launch
