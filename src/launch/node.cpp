#include "launch/node.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include <fmt/format.h>

#include "base/overloaded.h"
#include "base/resources.h"
#include "launch/console.h"
#include "net/wire.h"

namespace ripstop::launch {

Node::Node(EventLoop& loop, const Credentials& credentials, std::string token, Address supervisor,
           const NodeSettings& settings, const Policy& policy, bool shares_process)
    : loop_(loop),
      credentials_(credentials),
      token_(std::move(token)),
      supervisor_(std::move(supervisor)),
      settings_(settings),
      policy_(policy),
      shares_process_(shares_process),
      crew_(loop, settings.crew, [this](const ToServer& message) { send(message); }),
      beats_(loop.every(kBeatPeriod, [this] { send(Beat{}); })) {
  call();
}

void Node::call() {
  peer_.emplace(loop_, credentials_, supervisor_,
                Peer::Hooks{.receive = [this](const std::string& frame,
                                              const Attachments& /*none*/) { receive(frame); },
                            .lost = [this](const Peer::Loss& loss) { lose(loss); }});
  // Relayed output may rightly wait for long, as behind a pager.
  if (!settings_.relays) peer_->give_up_after(policy_.evict_after);
  send(Enlist{.name = settings_.name,
              .slots = settings_.slots,
              .index = settings_.index,
              .ip = peer_->local_ip(),
              .master_port = settings_.master_port,
              .wants_notices = !settings_.relays && !shares_process_});
}

void Node::send(const ToServer& message) {
  const auto* output = std::get_if<Output>(&message);
  if (output != nullptr && !(settings_.relays && peer_)) {
    show(*output);
  } else if (peer_) {
    peer_->send(wire::encode(message));
  }
}

void Node::receive(const std::string& frame) {
  heard_ = true;
  std::visit(
      Overloaded{[&](const Start& order) {
                   crew_.start(order.worker, order.place.rank, variables_for(order));
                 },
                 [&](const Signal& signal) { crew_.signal(signal.worker, signal.number); },
                 [&](const Rerank& rerank) { crew_.rerank(rerank.worker, rerank.rank); },
                 [&](const Notice& notice) { say(notice.text); },
                 [&](const End& end) { leave(end.status, SIGKILL, {}); }, [](const auto&) {}},
      wire::decode<ToClient>(frame));
}

void Node::lose(const Peer::Loss& loss) {
  peer_.reset();
  const std::string where = supervisor_.text();
  if (loss.kind == Peer::Loss::Kind::kStranger) {
    say(fmt::format("the launcher at {} {}, or another --rdzv-id.", where, loss.reason));
  } else if (heard_) {
    say(fmt::format("{} has lost the launcher at {}: {}.", settings_.name, where, loss.reason));
  } else if (settings_.relays || unanswered_for_ > policy_.start_timeout) {
    say(fmt::format("{} cannot reach the launcher at {}: {}.", settings_.name, where, loss.reason));
  } else {
    return;  // Launchers that a scheduler starts come in any order.
  }
  leave(1, SIGTERM, policy_.grace);
}

void Node::tick(Millis elapsed) {
  if (status_) {
    kill_in_ -= elapsed;
    if (kill_in_ <= Millis{0}) crew_.signal_all(SIGKILL);
    return;
  }
  unanswered_for_ += elapsed;
  if (!peer_) call();
}

void Node::interrupt(int signal) {
  if (signal == SIGUSR1 || signal == SIGUSR2) return crew_.signal_all(signal);
  if (status_) return crew_.signal_all(signal == SIGINT ? SIGKILL : signal);
  say(fmt::format("{} is stopped by {}.", settings_.name, signal_name(signal)));
  leave(128 + signal, signal, policy_.shutdown_grace);
}

void Node::leave(int status, int signal, Millis grace) {
  peer_.reset();
  status_ = status;
  kill_in_ = grace;
  crew_.signal_all(signal);
}

std::optional<int> Node::status() const {
  // A process that SIGKILL does not end must not hold the launcher.
  return crew_.empty() || kill_in_ < -policy_.grace ? status_ : std::nullopt;
}

std::vector<std::string> Node::variables_for(const Start& order) const {
  std::vector<std::string> variables;
  const auto set = [&](std::string_view name, const auto& value) {
    variables.push_back(fmt::format("{}={}", name, value));
  };
  const Place& place = order.place;
  set("HOROVOD_RANK", place.rank);
  set("HOROVOD_SIZE", place.size);
  set("HOROVOD_LOCAL_RANK", place.local_rank);
  set("HOROVOD_LOCAL_SIZE", place.local_size);
  set("HOROVOD_CROSS_RANK", place.cross_rank);
  set("HOROVOD_CROSS_SIZE", place.cross_size);
  set("HOROVOD_HOSTNAME", settings_.name);
  set("HOROVOD_ELASTIC", order.elastic ? 1 : 0);

  set("RANK", place.rank);
  set("WORLD_SIZE", place.size);
  set("LOCAL_RANK", place.local_rank);
  set("LOCAL_WORLD_SIZE", place.local_size);
  set("GROUP_RANK", place.host_rank);
  set("GROUP_WORLD_SIZE", place.hosts);
  set("ROLE_RANK", place.rank);
  set("ROLE_WORLD_SIZE", place.size);
  set("MASTER_ADDR", settings_.master_address.empty() ? order.master_ip : settings_.master_address);
  set("MASTER_PORT", order.master_port);
  set("TORCHELASTIC_RESTART_COUNT", order.restarts);
  set("TORCHELASTIC_MAX_RESTARTS", order.max_restarts);
  set("TORCHELASTIC_USE_AGENT_STORE", "False");  // Rank 0 serves torch's store.
  if (place.local_size > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) {
    set("OMP_NUM_THREADS", std::max(1U, usable_cores() / place.local_size));
  }

  set("RIPSTOP_LAUNCH_ADDRESS", supervisor_.text());
  set("RIPSTOP_LAUNCH_TOKEN", token_);
  set("RIPSTOP_LAUNCH_HOST", place.host_rank);
  set("RIPSTOP_LAUNCH_WORKER", order.worker);
  set("RIPSTOP_LAUNCH_PARENT", ::getpid());
  return variables;
}

}  // namespace ripstop::launch
