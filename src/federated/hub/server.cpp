#include "federated/hub/server.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <map>
#include <thread>
#include <utility>

#include <fmt/format.h>

#include "agent/process.h"
#include "base/overloaded.h"
#include "cluster/folder_lock.h"
#include "federated/aggregation.h"
#include "federated/chores.h"
#include "federated/hub/dispatcher.h"
#include "federated/link.h"
#include "federated/registry.h"
#include "federated/update_check.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

using HubClock = std::chrono::steady_clock;

/// Callers that have not yet shown a known key. The oldest makes room for a new one.
constexpr std::size_t kMostStrangers = 512;
constexpr std::size_t kMostBacklog = 256;
constexpr std::chrono::seconds kStoppingTime{20};

Fd claim_hub(const Registry& registry) {
  if (Fd lock = try_lock_run_folder(registry.folder())) return lock;
  throw UsageError(fmt::format(
      "a hub is already running in {} (process {}). End it with `ripstop hub stop`, or set another "
      "RIPSTOP_HOME.",
      registry.folder().string(), registry.hub_pid().value_or(0)));
}

Fd open_port(const Registry& registry, const std::optional<std::string>& listen) {
  constexpr std::string_view kAdvice = "Give --listen another port, or end the program that has it";
  if (listen) return listen_on(listening_address(*listen), kAdvice);
  try {
    return listen_on({"127.0.0.1", registry.address().value_or(Address{}).port});
  } catch (const UsageError&) {
    return listen_on({"127.0.0.1", 0}, kAdvice);
  }
}

}  // namespace

class HubServer::Impl {
 public:
  Impl(EventLoop& loop, HubOptions options)
      : loop_(loop),
        options_(std::move(options)),
        registry_(options_.home),
        lock_(claim_hub(registry_)),
        identity_(identity_in(registry_.folder())),
        spool_(registry_.folder() / "spool"),
        port_(open_port(registry_, options_.listen)),
        port_watch_(loop.when_readable(port_.get(), [this] { accept(); })),
        chores_(loop) {
    registry_.set_address(address());
  }

  [[nodiscard]] Address address() const { return local_address(port_); }

  void expel_revoked() {
    std::map<std::string, bool> belongs;
    try {
      for (const json::value& entry : registry_.list()) {
        belongs[string_of(member(entry, "name"))] |= member(entry, "state") == "member";
      }
    } catch (const Error& error) {
      options_.say(
          fmt::format("{} The hub ends, since it cannot tell who is revoked.", error.what()));
      throw;
    }
    for (const auto& item : belongs) {
      if (!item.second) act([&] { dispatcher_.expel(item.first); });
    }
  }

 private:
  struct Caller {
    std::optional<Link> link;
    std::optional<Member> member;
  };

  void accept() {
    while (Fd socket = accept_from(port_)) {
      const auto is_stranger = [](const auto& item) { return !item.second.member; };
      if (std::cmp_greater_equal(std::ranges::count_if(callers_, is_stranger), kMostStrangers)) {
        callers_.erase(std::ranges::find_if(callers_, is_stranger));
      }
      const ConnectionId id = ++accepted_;
      const auto open = [&](WebSocket::Events events) {
        const auto doorman = [this, id, from = remote_address(socket)](const auto& caller) {
          return refusal_of(id, caller, from);
        };
        return std::make_unique<WebSocket>(loop_, identity_, std::move(socket), doorman,
                                           std::move(events));
      };
      callers_[id].link.emplace(loop_, &spool_, open, events_of(id));
    }
  }

  std::optional<std::string> refusal_of(ConnectionId id, const WebSocket::Caller& caller,
                                        const Address& from) {
    if (caller.path != kProtocolPath) {
      return fmt::format("the hub speaks {}. Install the same release of Ripstop.", kProtocolPath);
    }
    try {
      const Member member = registry_.admit(caller.fingerprint, caller.secret);
      callers_.at(id).member = member;
      if (!caller.secret.empty()) {
        options_.say(
            fmt::format("{} {} has joined from {}", name_of(member.role), member.name, from.ip));
      }
      act([&] { dispatcher_.connect(id, member); });
      return std::nullopt;
    } catch (const UsageError& error) {
      options_.say(fmt::format("refused a caller from {}: {}", from.ip, error.what()));
      return error.what();
    } catch (const Error& error) {
      options_.say(error.what());
      return "";
    }
  }

  Link::Events events_of(ConnectionId id) {
    return {
        .opened = [] {},
        .allowance = [this, id](const Message& head) { return dispatcher_.allowance(id, head); },
        .received = [this,
                     id](const Message& sent) { act([&] { dispatcher_.receive(id, sent); }); },
        .closed =
            [this, id](const WebSocket::Closure& closure) {
              callers_.erase(id);
              act([&] { dispatcher_.disconnect(id, closure.reason); });
            }};
  }

  [[nodiscard]] Millis now() const {
    return std::chrono::duration_cast<Millis>(HubClock::now() - started_);
  }

  /// Gives the dispatcher the time and `input`, and carries out what it decides.
  void act(const std::function<void()>& input) {
    dispatcher_.advance(now());
    input();
    for (Effect& effect : dispatcher_.take_effects()) {
      std::visit(Overloaded{[this](Send& send) { deliver(send); },
                            [this](const Check& check) { begin(check); },
                            [this](const Reduce& reduce) { begin(reduce); },
                            [this](const HangUp& hang_up) { callers_.erase(hang_up.connection); },
                            [this](const Say& say) { options_.say(say.text); }},
                 effect);
    }
    const std::optional<Millis> due = dispatcher_.alarm();
    alarm_ = due ? loop_.every(*due - now() + Millis(1), [this] { act([] {}); }) : nullptr;
  }

  void deliver(Send& send) {
    const auto caller = callers_.find(send.to);
    if (caller == callers_.end()) return;
    Link& link = *caller->second.link;
    if (send.droppable && link.backlog() >= kMostBacklog) return;
    try {
      link.send(send.message);
    } catch (const UsageError& error) {
      options_.say(fmt::format("to {}: {}", caller->second.member->name, error.what()));
      link.send({refusal(text_at(send.message.head, "ticket"), error.what())});
    }
  }

  void begin(const Check& check) {
    chores_.add([this, check](const std::stop_token& /*stop*/) -> Chores::Sequel {
      std::optional<std::string> fault;
      try {
        fault = fault_in(check.update, check.model);
      } catch (const std::exception& error) {
        fault = fmt::format("could not be checked ({})", error.what());
      }
      return [this, round = check.round, node = check.node, fault] {
        act([&] { dispatcher_.checked(round, node, fault); });
      };
    });
  }

  void begin(const Reduce& reduce) {
    chores_.add([this, reduce](const std::stop_token& stop) -> Chores::Sequel {
      Files parts;
      std::string failure;
      try {
        parts = reduce.opening ? aggregate_masked(reduce.aggregation, *reduce.opening, spool_, stop)
                               : aggregate(reduce.aggregation, spool_, stop);
      } catch (const std::exception& error) {
        failure = fmt::format("the hub could not aggregate: {}", error.what());
      }
      return [this, round = reduce.round, parts, failure] {
        act([&] { dispatcher_.reduced(round, parts, failure); });
      };
    });
  }

  EventLoop& loop_;
  HubOptions options_;
  Registry registry_;
  Fd lock_;
  Identity identity_;
  Spool spool_;
  Fd port_;
  EventLoop::Watch port_watch_;
  HubClock::time_point started_ = HubClock::now();
  Dispatcher dispatcher_;
  std::map<ConnectionId, Caller> callers_;
  ConnectionId accepted_ = 0;
  EventLoop::Watch alarm_;
  Chores chores_;  // Last, since its thread uses the spool.
};

HubServer::HubServer(EventLoop& loop, HubOptions options)
    : impl_(std::make_unique<Impl>(loop, std::move(options))) {}

HubServer::~HubServer() = default;

Address HubServer::address() const {
  return impl_->address();
}

void HubServer::expel_revoked() {
  impl_->expel_revoked();
}

void run_hub(const HubOptions& options, const std::function<void(const Address&)>& ready) {
  raise_descriptor_limit();
  EventLoop loop;
  std::optional<HubServer> server;
  // Before the lock is taken, by which others find this process.
  const EventLoop::Watch signals = loop.on_signals({SIGINT, SIGTERM, SIGUSR1}, [&](int signal) {
    signal == SIGUSR1 ? server->expel_revoked() : loop.stop();
  });
  ready(server.emplace(loop, options).address());
  loop.run();
}

bool stop_hub(const std::filesystem::path& home) {
  const Registry registry(home);
  const std::optional<int> pid = registry.hub_pid();
  if (!pid) return false;
  if (*pid <= 0) throw Error("the hub runs in another container. Stop it there.");
  check_system(::kill(*pid, SIGTERM), "stop the hub");
  for (const auto until = HubClock::now() + kStoppingTime; registry.hub_pid() == pid;) {
    if (HubClock::now() > until)
      throw Error(fmt::format("the hub, process {}, does not end.", *pid));
    std::this_thread::sleep_for(Millis(10));
  }
  return true;
}

}  // namespace ripstop::federated
