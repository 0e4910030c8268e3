// The sum of the hosts' partial sums, along the same tree as within a host.
//
// Cost for a host that holds K subtrees, with N bytes of gradient and H hosts: it sends
// (K + 1) * N * (H - 1) / H in an all-to-all and an all-gather, after a round of headers. For K = 1
// that is the traffic of a ring all-reduce. Two hosts with one subtree each just swap them. Rows of
// sparse gradients go to every host.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "collective/buffer.h"
#include "collective/gradient_sum.h"
#include "plan/placement.h"
#include "ripstop/transport.h"

namespace ripstop {

struct SharedSum {
  EngineRange engines;
  std::shared_ptr<const Buffer> buffer;
};

/// Gives buffers of the layout's size that nobody else uses.
struct SumBuffers {
  std::function<std::shared_ptr<const Buffer>()> whole;
  /// For another host's sum. Only one part of it is touched, so these are best kept apart.
  std::function<std::shared_ptr<const Buffer>()> replica;
};

/// Takes this host's sums, in order, and returns sums that cover all engines. Throws Error.
std::vector<SharedSum> exchange_sums(const GradientLayout& layout, std::span<const SharedSum> own,
                                     const SumBuffers& buffers, Transport& transport, Party& party);

}  // namespace ripstop
