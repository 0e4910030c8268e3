#include "collective/store_trial.h"

#include <algorithm>

namespace ripstop {
namespace {

constexpr std::uint32_t kPeriodChunks = 256;
constexpr std::uint32_t kChunksPerWay = 4;
/// Until both banks have been written in the new way, a chunk's time still shows the old one.
constexpr std::uint32_t kSettlingChunks = 2;

}  // namespace

bool StoreTrial::streams() const {
  return chunk_ < 2 * kChunksPerWay ? chunk_ >= kChunksPerWay : speeds_[1] > speeds_[0];
}

void StoreTrial::record(std::size_t bytes, std::chrono::duration<double> time) {
  if (chunk_ == 0) speeds_ = {};
  if (chunk_ < 2 * kChunksPerWay && chunk_ % kChunksPerWay >= kSettlingChunks && time.count() > 0) {
    double& speed = speeds_.at(chunk_ / kChunksPerWay);
    speed = std::max(speed, static_cast<double>(bytes) / time.count());
  }
  chunk_ = (chunk_ + 1) % kPeriodChunks;
}

}  // namespace ripstop
