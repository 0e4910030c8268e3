#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "cluster/peer.h"
#include "cluster/protocol.h"

namespace ripstop {

/// What the latest probe of an address has shown.
struct Finding {
  std::optional<Standing> standing;
  Peer::Loss loss;  ///< Why there is none.
  std::string label;
  std::string local_ip;  ///< This host's, on the route there.
};
/// None for an address whose first probe is under way.
using Findings = std::map<Address, std::optional<Finding>>;

/// Probes some addresses again and again.
class Survey {
 public:
  /// `changed` is called from the loop after each answer, and may destroy the survey.
  Survey(EventLoop& loop, const Credentials& credentials, std::function<void()> changed);

  void include(const Address& address);
  void tick();
  [[nodiscard]] const Findings& findings() const { return findings_; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Target {
    std::optional<Peer> probe;
    Clock::time_point due;
  };

  void probe(const Address& address);
  void record(const Address& address, std::optional<Standing> standing, Peer::Loss loss);

  EventLoop& loop_;
  const Credentials& credentials_;
  std::function<void()> changed_;
  std::map<Address, Target> targets_;
  Findings findings_;
  EventLoop::Watch notice_;
};

}  // namespace ripstop
