// How `ripstop status`, `scale` and `stop` reach a running job.
//
// Requests go through an abstract Unix socket that is named after the folder. Both ends check that
// the other is the same user, or root. The socket knows nothing of the workers' protocol.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <variant>

#include "base/fd.h"
#include "net/channel.h"
#include "net/event_loop.h"

namespace ripstop {

struct AskStatus {};
struct AskScale {
  std::uint32_t workers = 0;
};
struct AskStop {};
struct AskOverrule {};
using ControlRequest = std::variant<AskStatus, AskScale, AskStop, AskOverrule>;

class ControlListener {
 public:
  using Reply = std::function<void(const std::string& answer)>;
  /// Replies now or later, or throws UsageError to refuse.
  using Handler = std::function<void(const ControlRequest&, const Reply&)>;

  /// Throws Error if it cannot listen.
  ControlListener(EventLoop& loop, const std::filesystem::path& directory, Handler handler);

 private:
  struct Client {
    std::shared_ptr<Channel> channel;
    EventLoop::Watch watch;
  };

  void accept();
  void serve(std::list<Client>::iterator client);

  EventLoop& loop_;
  Handler handler_;
  Fd socket_;
  EventLoop::Watch watch_;
  std::list<Client> clients_;
};

// The commands. All throw Error, with a message for the user.

/// A JSON object, whether the job is running or not.
std::string job_status(const std::filesystem::path& directory);
void scale_job(const std::filesystem::path& directory, std::uint32_t workers);
/// Lets a host that is cut off go on without a majority.
void overrule_job(const std::filesystem::path& directory);
/// Returns when the job has ended, or false if `keep_waiting`, asked now and then, says no.
bool stop_job(const std::filesystem::path& directory, const std::function<bool()>& keep_waiting);

}  // namespace ripstop
