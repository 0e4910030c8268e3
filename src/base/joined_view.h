#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace ripstop {

/// Several runs of memory, to be read as one. Whole pages of shared mappings are mapped once more,
/// side by side, and must then stay as they are. Anything else is copied.
class JoinedView {
 public:
  explicit JoinedView(std::span<const std::span<const std::byte>> parts);
  JoinedView(const JoinedView&) = delete;
  JoinedView& operator=(const JoinedView&) = delete;
  ~JoinedView();

  [[nodiscard]] const std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] bool holds(const void* address) const {
    const std::less<const void*> before;
    return !before(address, data()) && before(address, data() + bytes_.size());
  }

 private:
  std::span<std::byte> bytes_;
  int owner_pid_;
};

}  // namespace ripstop
