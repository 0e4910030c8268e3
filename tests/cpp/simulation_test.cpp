// The real coordinator and the real workers, through seeded schedules of faults.
//
//   RIPSTOP_SIMULATION_SEEDS=100000   runs that many schedules
//   RIPSTOP_SIMULATION_SEED=17        replays one, and prints its faults and events
#include <sched.h>

#include <cstdlib>
#include <iostream>

#include <gtest/gtest.h>

#include "simulation_run.h"

namespace ripstop::simulation {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr std::uint64_t kDefaultSeeds = 300;
#else
constexpr std::uint64_t kDefaultSeeds = 4000;
#endif

std::optional<std::uint64_t> setting(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::optional(std::stoull(text)) : std::nullopt;
}

/// Resumes a job until it finishes. Returns the digest of all that happened.
std::uint64_t simulate(std::uint64_t seed, Tally& tally, bool traces = false) {
  World world(seed, tally, traces);
  try {
    std::optional<Outcome> outcome;
    while (!outcome || outcome->kind != Outcome::Kind::kFinished) outcome = Run(world).run();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "RIPSTOP_SIMULATION_SEED=" << seed << ": " << error.what();
  }
  return world.transcript;
}

/// Only one thread runs at a time, and the baton passes much faster within one core.
class Simulation : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(::sched_getaffinity(0, sizeof cores_, &cores_), 0);
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    ::sched_setaffinity(0, sizeof one, &one);
  }
  void TearDown() override { ::sched_setaffinity(0, sizeof cores_, &cores_); }

 private:
  cpu_set_t cores_{};
};

TEST_F(Simulation, EveryScheduleOfFaultsEndsWithTheReferenceBits) {
  Tally tally;
  if (const auto seed = setting("RIPSTOP_SIMULATION_SEED")) {
    simulate(*seed, tally, true);
    return;
  }
  const std::uint64_t seeds = setting("RIPSTOP_SIMULATION_SEEDS").value_or(kDefaultSeeds);
  for (std::uint64_t seed = 0; seed < seeds; ++seed) simulate(seed, tally);

  for (const auto& [name, count] : tally) std::cout << count << '\t' << name << '\n';
  if (seeds < kDefaultSeeds) return;
  for (const char* name : {"fault: crash",
                           "fault: kill all",
                           "fault: kill the leader",
                           "fault: power cut",
                           "fault: slow micro-batch",
                           "fault: stop",
                           "leave: died",
                           "leave: exception",
                           "leave: frozen",
                           "leave: scale",
                           "leave: signal",
                           "leave: stuck",
                           "late join",
                           "skipped call",
                           "reduced slice",
                           "shared update",
                           "halt",
                           "rollback",
                           "resume within a call",
                           "exchange",
                           "takeover",
                           "detached worker",
                           "leave: host",
                           "released host",
                           "route",
                           "route across hosts",
                           "restarted pass",
                           "lost stage",
                           "paused tick",
                           "fault: broken connection"}) {
    EXPECT_GT(tally[name], seeds / 100) << name << " hardly occurred";
  }
}

TEST_F(Simulation, ASeedReplaysExactly) {
  Tally tally;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    EXPECT_EQ(simulate(seed, tally), simulate(seed, tally)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace ripstop::simulation
