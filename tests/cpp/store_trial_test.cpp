#include "collective/store_trial.h"

#include <gtest/gtest.h>

namespace ripstop {
namespace {

using std::chrono::microseconds;

/// Runs so many chunks at these costs, and returns how many were streamed.
int streamed(StoreTrial& trial, int chunks, microseconds cached, microseconds streaming) {
  int count = 0;
  for (int i = 0; i < chunks; ++i) {
    count += trial.streams() ? 1 : 0;
    trial.record(1 << 18, trial.streams() ? streaming : cached);
  }
  return count;
}

TEST(StoreTrial, FollowsTheFasterWayAsItChanges) {
  StoreTrial trial;
  EXPECT_LT(streamed(trial, 1024, microseconds(20), microseconds(30)), 30);
  EXPECT_GT(streamed(trial, 1024, microseconds(70), microseconds(30)), 994);
  EXPECT_LT(streamed(trial, 1024, microseconds(40), microseconds(50)), 30);
}

TEST(StoreTrial, IsNotMisledByOneInterruptedChunk) {
  for (int interrupted = 0; interrupted < 10; ++interrupted) {
    StoreTrial trial;
    streamed(trial, interrupted, microseconds(20), microseconds(30));
    streamed(trial, 1, microseconds(4000), microseconds(4000));
    EXPECT_LT(streamed(trial, 100, microseconds(20), microseconds(30)), 5) << interrupted;
  }
}

}  // namespace
}  // namespace ripstop
