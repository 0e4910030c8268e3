#include "cluster/control.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <optional>

#include <fmt/format.h>

#include "cluster/event_log.h"
#include "cluster/folder_lock.h"
#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kAnswerTime{10};

struct Answer {
  bool refused = false;
  std::string text;
};

/// The folder's identity names the socket, so every path to the folder finds it.
class ControlAddress {
 public:
  explicit ControlAddress(const fs::path& directory) {
    struct stat status{};
    check_system(::stat(directory.c_str(), &status), "find " + directory.string());
    address_.sun_family = AF_UNIX;
    const char* end =
        fmt::format_to(&address_.sun_path[1], "ripstop-{}-{}", status.st_dev, status.st_ino);
    size_ = static_cast<socklen_t>(end - reinterpret_cast<const char*>(&address_));
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{};
  socklen_t size_ = 0;
};

Fd new_socket() {
  return Fd(check_system(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                         "create a socket"));
}

uid_t peer_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  check_system(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size),
               "identify a peer");
  return peer.uid;
}

bool may_control(uid_t client, uid_t job) {
  return client == job || client == 0;
}

/// None if no job is running there.
std::optional<Channel> connect_to(const fs::path& directory) {
  const ControlAddress address(directory);
  Fd socket = new_socket();
  if (::connect(socket.get(), address.get(), address.size()) < 0) return std::nullopt;
  if (!may_control(::geteuid(), peer_user(socket))) {
    throw Error(fmt::format("the job in {} belongs to another user.", directory.string()));
  }
  return Channel(std::move(socket));
}

/// None if the job ends first.
std::optional<std::string> ask(Channel& job, const fs::path& directory,
                               const ControlRequest& request) {
  job.send(wire::encode(request));
  const std::optional<std::string> frame = job.receive(kAnswerTime);
  if (!frame && job.closed()) return std::nullopt;
  if (!frame) {
    throw Error(
        fmt::format("the job in {} has not answered in {} s. Its launcher may be suspended.",
                    directory.string(), kAnswerTime.count()));
  }
  auto answer = wire::decode<Answer>(*frame);
  if (answer.refused) throw Error(answer.text);
  return std::move(answer.text);
}

Channel command(const fs::path& directory, const ControlRequest& request) {
  std::optional<Channel> job = connect_to(directory);
  if (job && ask(*job, directory, request)) return std::move(*job);
  throw Error(lock_holder_of(directory)
                  ? fmt::format("the job in {} cannot be reached. Use the machine and container "
                                "that it runs in.",
                                directory.string())
                  : fmt::format("no job is running in {}.", directory.string()));
}

}  // namespace

ControlListener::ControlListener(EventLoop& loop, const fs::path& directory, Handler handler)
    : loop_(loop), handler_(std::move(handler)), socket_(new_socket()) {
  const ControlAddress address(directory);
  check_system(::bind(socket_.get(), address.get(), address.size()), "open the control socket");
  check_system(::listen(socket_.get(), SOMAXCONN), "open the control socket");
  watch_ = loop_.when_readable(socket_.get(), [this] { accept(); });
}

void ControlListener::accept() {
  while (Fd socket{::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    if (!may_control(peer_user(socket), ::geteuid())) continue;
    const auto client =
        clients_.insert(clients_.end(), {std::make_shared<Channel>(std::move(socket)), {}});
    client->watch = loop_.when_readable(client->channel->fd(), [this, client] { serve(client); });
  }
}

void ControlListener::serve(std::list<Client>::iterator client) {
  const auto send = [weak = std::weak_ptr(client->channel)](const Answer& answer) {
    if (const auto channel = weak.lock()) {
      channel->post(wire::encode(answer));
      channel->flush();
    }
  };
  try {
    while (const std::optional<std::string> frame = client->channel->poll()) {
      const auto request = wire::decode<ControlRequest>(*frame);
      try {
        handler_(request, [send](const std::string& text) { send({false, text}); });
      } catch (const UsageError& error) {
        send({true, error.what()});
      }
    }
    if (client->channel->closed()) clients_.erase(client);
  } catch (const FormatError&) {
    clients_.erase(client);
  }
}

std::string job_status(const fs::path& directory) {
  if (std::optional<Channel> job = connect_to(directory)) {
    if (auto status = ask(*job, directory, AskStatus{})) return std::move(*status);
  }
  const std::optional<LastEvents> last = read_last_events(directory);
  if (!last) {
    throw Error(fmt::format("{} is no run folder: it has no events.jsonl.", directory.string()));
  }
  const bool running = last->state == "interrupted" && lock_holder_of(directory);
  return to_text(json::object{{"state", running ? "running" : last->state},
                              {"step", last->next_step},
                              {"epoch", last->epoch},
                              {"loss", last->loss},
                              {"target_workers", nullptr},
                              {"workers", json::array{}},
                              {"hosts", json::array{}},
                              {"checkpoint_step", last->checkpoint_step},
                              {"message", last->message}});
}

void scale_job(const fs::path& directory, std::uint32_t workers) {
  command(directory, AskScale{workers});
}

void overrule_job(const fs::path& directory) {
  command(directory, AskOverrule{});
}

bool stop_job(const fs::path& directory, const std::function<bool()>& keep_waiting) {
  Channel job = command(directory, AskStop{});
  while (!job.closed()) {
    job.receive(std::chrono::milliseconds(100));
    if (!keep_waiting()) return false;
  }
  return true;
}

}  // namespace ripstop
