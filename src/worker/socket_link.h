#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/memory_valet.h"
#include "net/channel.h"
#include "worker/link.h"

namespace ripstop {

/// An agent gives each process its socket under this number, and sets this variable to the version
/// of its protocol.
inline constexpr int kLinkFd = 3;
inline constexpr const char* kLinkVariable = "RIPSTOP_LINK";

/// The link to the agent, or to the Host in this process. Heartbeats come from a thread of its own,
/// so a worker that is merely slow, or holds an interpreter's lock, never looks dead.
class SocketLink : public Link {
 public:
  /// Waits for the Welcome. Throws Dismissed if none will come. `leave` has it send `farewell`.
  explicit SocketLink(Fd socket, ToCoordinator farewell = Leave{});
  ~SocketLink() override;

  [[nodiscard]] const Welcome& welcome() const override { return welcome_; }
  void send(const ToCoordinator& message) override;
  ToWorker receive() override;
  std::optional<ToWorker> poll() override;
  [[nodiscard]] std::chrono::duration<double> now() const override {
    return std::chrono::steady_clock::now().time_since_epoch();
  }
  void pause(std::chrono::microseconds duration) override;
  bool is_leader() override;
  void leave() noexcept override { leaving_ = true; }
  std::shared_ptr<const Buffer> allocate(std::size_t size) override;
  void prepare(std::size_t size) override { valet_.prepare(size); }
  void discard(std::shared_ptr<const Buffer> buffer) override { valet_.discard(std::move(buffer)); }
  std::shared_ptr<const Buffer> open(BufferId id) override;
  std::shared_ptr<const Buffer> open_copy(BufferId id) override;

 private:
  std::optional<ToWorker> filter(const std::string& frame);
  void read_ahead();
  void beat();

  Channel channel_;
  ToCoordinator farewell_;
  Welcome welcome_;
  MemoryValet valet_;
  std::atomic<bool> leader_ = false;
  std::atomic<bool> leaving_ = false;

  std::mutex sending_;  // Also guards the next three.
  std::map<BufferId, std::weak_ptr<const Buffer>> owned_;
  std::uint32_t last_serial_ = 0;
  bool closing_ = false;
  std::condition_variable wake_;

  std::mutex receiving_;  // Also guards the next three.
  std::map<BufferId, std::shared_ptr<const Buffer>> lent_;
  std::map<BufferId, std::shared_ptr<const Buffer>> revoked_;  // Until the next `receive`.
  std::optional<ToWorker> read_ahead_;

  std::thread heart_;
};

}  // namespace ripstop
