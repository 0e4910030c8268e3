#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "collective/buffer.h"
#include "coordinator/messages.h"

namespace ripstop {

/// All the I/O that a worker does. The simulator runs the same protocol over links of its own.
class Link {
 public:
  virtual ~Link() = default;

  [[nodiscard]] virtual const Welcome& welcome() const = 0;

  /// Any thread may call it.
  virtual void send(const ToCoordinator& message) = 0;

  /// Blocks for the next message. Lead, Lend and Revoke stay inside the link.
  virtual ToWorker receive() = 0;
  /// The same, if one has come.
  virtual std::optional<ToWorker> poll() = 0;

  [[nodiscard]] virtual std::chrono::duration<double> now() const = 0;
  /// Lets other processes run, for at least `duration`.
  virtual void pause(std::chrono::microseconds duration) = 0;

  /// Follows the latest Lead that has arrived. Any thread may call it.
  virtual bool is_leader() = 0;

  /// Sends Leave before the next message. Async-signal-safe.
  virtual void leave() noexcept = 0;

  /// A zeroed buffer that messages may name. Once dropped, it stays readable for the others until
  /// the coordinator's next Sweep.
  virtual std::shared_ptr<const Buffer> allocate(std::size_t size) = 0;

  /// Hints that a buffer of about this size will be wanted after the next step.
  virtual void prepare(std::size_t /*size*/) {}
  /// Drops a large buffer, if it can without making the caller wait.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it takes the reference over.
  virtual void discard(std::shared_ptr<const Buffer> /*buffer*/) {}

  /// A buffer that the last message received has named, to read.
  virtual std::shared_ptr<const Buffer> open(BufferId id) = 0;

  /// The same as a copy to keep and change, if possible one that costs no memory until it is used.
  virtual std::shared_ptr<const Buffer> open_copy(BufferId id) {
    struct Copy : Buffer {
      std::vector<std::byte> content;
    };
    const auto original = open(id);
    const auto copy = std::make_shared<Copy>();
    copy->content.assign(original->bytes.begin(), original->bytes.end());
    copy->bytes = copy->content;
    return copy;
  }

  /// Follows the worker's last message. Returns the job's outcome if it ends with this worker.
  virtual std::optional<Outcome> close() { return std::nullopt; }
};

}  // namespace ripstop
