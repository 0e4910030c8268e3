#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "collective/buffer.h"

namespace ripstop {

/// Places engines by the workers' measured speed. It is slow to change its mind, because even
/// shares make the fewest pieces and a change wastes what loaders have prefetched.
class Balancer {
 public:
  /// One engine has taken `worker` this long.
  void measure(WorkerId worker, double took_s);
  void forget(WorkerId worker) { engine_s_.erase(worker); }

  /// How many of a step's `engines` each member takes.
  std::vector<std::uint32_t> place_step(std::span<const WorkerId> members, std::uint32_t engines);
  /// The same for any other pass, which follows the steps and teaches nothing.
  [[nodiscard]] std::vector<std::uint32_t> place(std::span<const WorkerId> members,
                                                 std::uint32_t engines) const;

 private:
  [[nodiscard]] std::vector<double> times_of(std::span<const WorkerId> members) const;

  std::map<WorkerId, double> engine_s_;  // A moving average; 0 after a first, cold one.
  std::vector<WorkerId> members_;
  std::vector<std::uint32_t> counts_;
  std::uint32_t engines_ = 0;
  std::uint32_t steps_in_doubt_ = 0;
};

}  // namespace ripstop
