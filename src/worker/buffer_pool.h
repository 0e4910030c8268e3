#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "worker/link.h"

namespace ripstop {

/// Shared buffers of one size that are used again at every step, so that their pages and the
/// other workers' mappings of them stay in place.
class BufferPool {
 public:
  explicit BufferPool(Link& link) : link_(link) {}

  /// A buffer that nobody else holds. Asking for another size empties the pool.
  std::shared_ptr<const Buffer> take(std::size_t size) {
    if (!buffers_.empty() && buffers_.front()->bytes.size() != size) buffers_.clear();
    const auto idle =
        std::ranges::find_if(buffers_, [](const auto& buffer) { return buffer.use_count() == 1; });
    return idle != buffers_.end() ? *idle : buffers_.emplace_back(link_.allocate(size));
  }

  /// The buffers so far are not used again.
  void retire() { buffers_.clear(); }

 private:
  Link& link_;
  std::vector<std::shared_ptr<const Buffer>> buffers_;
};

}  // namespace ripstop
