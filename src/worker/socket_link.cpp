#include "worker/socket_link.h"

#include <fcntl.h>

#include <cstdlib>
#include <utility>

#include <fmt/format.h>

#include "net/secure_channel.h"
#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

struct LentBuffer : Buffer {
  LentBuffer(BufferId buffer, Fd file, Mapping::Access access = Mapping::Access::kRead)
      : mapping(file, access) {
    id = buffer;
    bytes = mapping.bytes();
    if (id.owner == kStore) checkpoint = std::move(file);
  }
  Mapping mapping;
  Fd checkpoint;
};

struct OwnBuffer : Buffer {
  OwnBuffer(BufferId buffer, std::unique_ptr<SharedMemory> own, std::size_t size)
      : Buffer{buffer, own->mapping.bytes().first(size)}, memory(std::move(own)) {}
  std::unique_ptr<SharedMemory> memory;
};

std::string encode(const ToCoordinator& message) {
  return wire::encode(message);
}

}  // namespace

std::unique_ptr<Worker> Worker::from_agent() {
  // NOLINTBEGIN(concurrency-mt-unsafe): a process calls this before it starts threads.
  const char* version = std::getenv(kLinkVariable);
  if (version == nullptr) return nullptr;
  if (version != std::to_string(kProtocolVersion)) {
    throw Error(fmt::format(
        "this program speaks version {} of Ripstop's protocol, and `ripstop run` version {}. Build "
        "it against the same release.",
        kProtocolVersion, version));
  }
  // Programs that this one starts are not workers.
  ::unsetenv(kLinkVariable);
  // NOLINTEND(concurrency-mt-unsafe)
  check_system(::fcntl(kLinkFd, F_SETFD, FD_CLOEXEC), "reach the agent");
  return std::make_unique<Worker>(std::make_unique<SocketLink>(Fd(kLinkFd)));
}

SocketLink::SocketLink(Fd socket, ToCoordinator farewell)
    : channel_(std::move(socket)), farewell_(std::move(farewell)) {
  const ToWorker first = SocketLink::receive();
  if (const auto* dismiss = std::get_if<Dismiss>(&first)) throw Dismissed(dismiss->outcome.message);
  welcome_ = std::get<Welcome>(first);
  leader_ = welcome_.leader;
  heart_ = std::thread([this] { beat(); });
}

SocketLink::~SocketLink() {
  {
    const std::scoped_lock lock(sending_);
    closing_ = true;
  }
  wake_.notify_one();
  heart_.join();
}

void SocketLink::beat() {
  const std::chrono::milliseconds period(welcome_.heartbeat_ms);
  while (true) {
    {
      std::unique_lock lock(sending_);
      if (wake_.wait_for(lock, period, [this] { return closing_; })) return;
    }
    try {
      SocketLink::send(Heartbeat{});
    } catch (const Error&) {
      return;  // The agent takes silence for what it is.
    }
  }
}

void SocketLink::send(const ToCoordinator& message) {
  const std::scoped_lock lock(sending_);
  std::erase_if(owned_, [this](const auto& item) {
    const bool dropped = item.second.expired();
    if (dropped) channel_.post(encode(Unshare{item.first}));
    return dropped;
  });
  if (leaving_.exchange(false)) channel_.post(encode(farewell_));
  channel_.send(encode(message));
}

std::optional<ToWorker> SocketLink::filter(const std::string& frame) {
  auto message = wire::decode<ToWorker>(frame);
  if (const auto* lead = std::get_if<Lead>(&message)) {
    leader_ = lead->leader;
  } else if (const auto* lend = std::get_if<Lend>(&message)) {
    lent_[lend->buffer] = std::make_shared<LentBuffer>(lend->buffer, channel_.take_attachment());
  } else if (const auto* revoke = std::get_if<Revoke>(&message)) {
    revoked_.insert(lent_.extract(revoke->buffer));
  } else {
    return message;
  }
  return std::nullopt;
}

ToWorker SocketLink::receive() {
  const std::scoped_lock lock(receiving_);
  while (!read_ahead_) {
    const std::optional<std::string> frame = channel_.receive();
    if (!frame) return Dismiss{{Outcome::Kind::kFailed, "the job has ended"}};
    read_ahead_ = filter(*frame);
  }
  revoked_.clear();
  return std::exchange(read_ahead_, std::nullopt).value();
}

void SocketLink::read_ahead() {
  while (!read_ahead_) {
    const std::optional<std::string> frame = channel_.poll();
    if (!frame) break;
    read_ahead_ = filter(*frame);
  }
}

std::optional<ToWorker> SocketLink::poll() {
  {
    const std::scoped_lock lock(receiving_);
    read_ahead();
    if (!read_ahead_ && !channel_.closed()) return std::nullopt;
  }
  return receive();
}

void SocketLink::pause(std::chrono::microseconds duration) {
  if (duration.count() == 0) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(duration);
  }
}

bool SocketLink::is_leader() {
  // A thread that is receiving keeps the flag up to date.
  if (const std::unique_lock lock(receiving_, std::try_to_lock); lock) read_ahead();
  return leader_;
}

std::shared_ptr<const Buffer> SocketLink::allocate(std::size_t size) {
  std::unique_ptr<SharedMemory> memory = valet_.take(size);
  Fd file = std::move(memory->file);
  const std::scoped_lock lock(sending_);
  const BufferId id{welcome_.worker, ++last_serial_};
  auto buffer = std::make_shared<OwnBuffer>(id, std::move(memory), size);
  owned_[id] = buffer;
  channel_.send(encode(Share{id}), std::move(file));
  return buffer;
}

std::shared_ptr<const Buffer> SocketLink::open(BufferId id) {
  if (id.owner == welcome_.worker) {
    const std::scoped_lock lock(sending_);
    return std::shared_ptr(owned_.at(id));
  }
  const std::scoped_lock lock(receiving_);
  return lent_.contains(id) ? lent_.at(id) : revoked_.at(id);
}

std::shared_ptr<const Buffer> SocketLink::open_copy(BufferId id) {
  if (id.owner != kStore) return Link::open_copy(id);
  const auto lent = std::static_pointer_cast<const LentBuffer>(open(id));
  return std::make_shared<LentBuffer>(BufferId{welcome_.worker}, lent->checkpoint.duplicate(),
                                      Mapping::Access::kPrivate);
}

}  // namespace ripstop
