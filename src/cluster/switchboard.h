#pragma once

#include <functional>
#include <map>
#include <set>

#include "coordinator/messages.h"
#include "net/channel.h"
#include "net/event_loop.h"

namespace ripstop {

/// The sockets of a host's workers, and the shared memory that they have published. Holding each
/// buffer's descriptor here is what lets it outlive its owner.
class Switchboard {
 public:
  using Receiver = std::function<void(WorkerId, const ToCoordinator&)>;
  using FileOpener = std::function<Fd(CheckpointNumber)>;

  Switchboard(EventLoop& loop, Receiver receiver, FileOpener open_file);

  void attach(WorkerId worker, Fd socket);
  /// Delivers the worker's last messages, and closes its socket.
  void detach(WorkerId worker);

  /// Lends the worker each buffer that `message` names, and sends it. Never blocks.
  void send(WorkerId worker, const ToWorker& message);
  void send_to_all(const ToWorker& message);

  [[nodiscard]] Fd buffer(BufferId id) const { return buffers_.at(id).duplicate(); }
  /// Takes a copy of another host's buffer, until the next sweep.
  void import(BufferId id, Fd copy);
  /// Frees the buffers that were unshared, or whose owner is detached.
  void sweep();
  /// Another coordinator may have given their numbers to other checkpoints.
  void forget_files() { files_.clear(); }

 private:
  struct Connection {
    Channel channel;
    std::set<BufferId> lent;
    EventLoop::Watch readable;
    EventLoop::Watch writable;
  };

  void read(WorkerId worker);
  void flush(Connection& connection);

  EventLoop& loop_;
  Receiver receiver_;
  FileOpener open_file_;
  std::map<WorkerId, Connection> connections_;
  std::map<BufferId, Fd> buffers_;
  std::set<BufferId> unshared_;
  // Until the next sweep. A state with a frozen part is joined in memory, which workers then share.
  std::map<CheckpointNumber, Fd> files_;
};

}  // namespace ripstop
