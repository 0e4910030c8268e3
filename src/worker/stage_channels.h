// Messages between the stages of a split model. Each is safetensors, so it carries its own shapes.
//
// Within a host a message is written once into shared memory, and the host passes word of it on.
// Between hosts its size and then its bytes go through the Transport. Sending never waits.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "worker/party.h"
#include "worker/session.h"

namespace ripstop {

/// The memory of what is received lasts as long as this does, and its content until the next send
/// or pass.
struct Received {
  Snapshot message;
  std::shared_ptr<const void> memory;
};

/// Methods throw Interruption if the pass cannot go on.
class StageChannels {
 public:
  explicit StageChannels(Session& session) : session_(session) {}

  /// Begins a pass. That follows a barrier, so nobody still reads what was sent in an earlier one.
  void open(Route route);
  /// Tells the coordinator that this worker has sent and received all.
  void close();

  [[nodiscard]] const Route& route() const { return route_; }
  [[nodiscard]] const Leg& own() const { return route_.legs[party_.value().rank()]; }

  void send(std::uint32_t rank, const Snapshot& message);
  Received receive(std::uint32_t rank);
  /// Reads what has come, without waiting.
  void attend();

 private:
  /// A mate on this host.
  struct Neighbour {
    std::deque<Received> inbox;
    std::uint64_t taken = 0;                           // Out of the inbox.
    std::deque<std::shared_ptr<const Buffer>> unread;  // Of what was sent.
    std::uint64_t read = 0;
  };

  [[nodiscard]] bool is_neighbour(std::uint32_t rank) const;
  std::shared_ptr<const Buffer> take_buffer(std::size_t size);
  void accept(const Baton& baton);
  void throw_if_interrupted();
  template <class Use>
  void use_transport(Use use);

  Session& session_;
  Route route_;
  std::optional<OrderedParty> party_;
  std::map<WorkerId, Neighbour> neighbours_;
  std::vector<std::shared_ptr<const Buffer>> buffers_;  // Ascending in size.
};

}  // namespace ripstop
