#pragma once

#include <cstdint>

namespace ripstop {

/// Where a job stands: the next step that it will take.
struct Cursor {
  std::uint64_t step = 0;
  std::uint64_t epoch = 0;
  std::uint64_t step_in_epoch = 0;

  bool operator==(const Cursor&) const = default;
};

}  // namespace ripstop
