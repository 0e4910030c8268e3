#include "cluster/switchboard.h"

#include <vector>

#include "net/wire.h"

namespace ripstop {
namespace {

void post(Channel& channel, const ToWorker& message, Fd attachment = {}) {
  channel.post(wire::encode(message), std::move(attachment));
}

}  // namespace

Switchboard::Switchboard(EventLoop& loop, Receiver receiver, FileOpener open_file)
    : loop_(loop), receiver_(std::move(receiver)), open_file_(std::move(open_file)) {}

void Switchboard::attach(WorkerId worker, Fd socket) {
  Connection& connection =
      connections_.emplace(worker, Connection{Channel(std::move(socket))}).first->second;
  connection.readable =
      loop_.when_readable(connection.channel.fd(), [this, worker] { read(worker); });
}

void Switchboard::detach(WorkerId worker) {
  if (connections_.contains(worker)) read(worker);
  connections_.erase(worker);
}

void Switchboard::read(WorkerId worker) {
  Connection& connection = connections_.at(worker);
  while (const std::optional<std::string> frame = connection.channel.poll()) {
    const auto message = wire::decode<ToCoordinator>(*frame);
    if (const auto* share = std::get_if<Share>(&message)) {
      buffers_[share->buffer] = connection.channel.take_attachment();
    } else if (const auto* unshare = std::get_if<Unshare>(&message)) {
      unshared_.insert(unshare->buffer);
    } else {
      receiver_(worker, message);
    }
  }
  // A closed socket decides nothing. The worker's exit or its silence will.
  if (connection.channel.closed()) connection.readable.reset();
}

void Switchboard::flush(Connection& connection) {
  if (connection.channel.flush()) {
    connection.writable.reset();
  } else if (!connection.writable) {
    connection.writable =
        loop_.when_writable(connection.channel.fd(), [this, &connection] { flush(connection); });
  }
}

void Switchboard::send(WorkerId worker, const ToWorker& message) {
  const auto found = connections_.find(worker);
  if (found == connections_.end()) return;
  Connection& connection = found->second;
  const std::vector<BufferId> named = buffers_named_in(message);
  for (const BufferId id : named) {
    if (id.owner == kStore) {
      if (!files_.contains(id.serial)) files_.emplace(id.serial, open_file_(id.serial));
      post(connection.channel, Lend{id}, files_.at(id.serial).duplicate());
    } else if (id.owner != worker && connection.lent.insert(id).second) {
      post(connection.channel, Lend{id}, buffer(id));
    }
  }
  post(connection.channel, message);
  for (const BufferId id : named) {
    if (id.owner == kStore) post(connection.channel, Revoke{id});
  }
  flush(connection);
}

void Switchboard::send_to_all(const ToWorker& message) {
  for (const auto& [worker, connection] : connections_) send(worker, message);
}

void Switchboard::import(BufferId id, Fd copy) {
  buffers_[id] = std::move(copy);
  for (auto& [worker, connection] : connections_) connection.lent.erase(id);
}

void Switchboard::sweep() {
  files_.clear();
  std::erase_if(buffers_, [this](const auto& item) {
    const BufferId id = item.first;
    if (unshared_.erase(id) == 0 && connections_.contains(id.owner)) return false;
    for (auto& [worker, connection] : connections_) {
      if (connection.lent.erase(id) != 0) send(worker, Revoke{id});
    }
    return true;
  });
}

}  // namespace ripstop
