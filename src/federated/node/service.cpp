#include "federated/node/service.h"

#include <algorithm>
#include <csignal>
#include <limits>
#include <list>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "base/hash.h"
#include "cluster/control.h"
#include "federated/node/plan_host.h"
#include "federated/node/site.h"
#include "federated/uplink.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

/// After this long without work, a plan's process gives its memory back, and tasks that no hub has
/// asked for again are dropped.
constexpr std::chrono::minutes kIdleTime{10};
constexpr std::size_t kMostAuditedBytes = 4096;
constexpr std::size_t kMostUnsentProgress = 16;
constexpr std::string_view kOwnFault = "the node has a fault of its own. Its log has the cause";

struct NodeTask {
  Message order;
  std::string experiment;
  std::string ticket;
  /// The hub has asked for it over this connection. If not, it may be of no use to anyone.
  bool wanted = true;
  bool running = false;
  std::filesystem::path update;
  json::object audited;
  std::optional<Message> result;
};

Fd claim_node(const Profile& profile, const std::string& name) {
  if (Fd lock = try_lock_run_folder(profile.folder())) return lock;
  throw UsageError(fmt::format("the node {} is already running, as process {}.", name,
                               lock_holder_of(profile.folder()).value_or(0)));
}

class NodeService {
 public:
  explicit NodeService(const NodeOptions& options)
      : options_(options),
        signals_(loop_.on_signals({SIGINT, SIGTERM}, [this](int /*signal*/) { loop_.stop(); })),
        profile_(options.home, Role::kNode, options.name),
        lock_(claim_node(profile_, options.name)),
        site_(profile_.folder()),
        spool_(profile_.folder() / "spool"),
        host_(loop_, options.command, profile_.folder() / "plans.log",
              {.said = [this](const json::object& frame) { hear(frame); },
               .died = [this](const std::string& how) { crashed(how); },
               .output = options.output}),
        uplink_(loop_, profile_, &spool_,
                {.opened = [this] { opened(); },
                 .allowance = [this](const Message& head) { return allowance(head); },
                 .received = [this](Message message) { receive(std::move(message)); },
                 .closed = [this](const WebSocket::Closure& closure) { closed(closure); }}) {}

  void run() {
    loop_.run();
    if (refusal_) throw Error(*refusal_);
  }

 private:
  void opened() {
    complaint_.clear();
    hello();
    options_.online();
  }

  void hello() {
    json::object held;
    for (const NodeTask& task : tasks_) held[task.experiment] = task.ticket;
    uplink_.send({{{"type", "hello"}, {"tasks", held}}});
  }

  void closed(const WebSocket::Closure& closure) {
    for (NodeTask& task : tasks_) task.wanted = false;
    if (closure.refused) {
      refusal_ = closure.reason;
      loop_.stop();
    } else if (std::exchange(complaint_, closure.reason) != closure.reason) {
      options_.say(closure.reason + " The node keeps trying.");
    }
  }

  void receive(Message message) {
    const std::string type = message.type();
    if (type == "question") {
      uplink_.send(
          {{{"type", "answer"}, {"poll", message.at("poll")}, {"answer", answer(message)}}});
    } else if (type == "task") {
      take(std::move(message));
    } else if (type == "release") {
      drop_if([experiment = message.text("experiment"),
               ticket = message.text("ticket")](const NodeTask& task) {
        return task.experiment == experiment && task.ticket == ticket;
      });
    }
    go_on();
  }

  [[nodiscard]] bool trusts(const Message& message) const {
    return !options_.always_ask && uplink_.to_own_hub() && bool_of(message.at("local"));
  }

  [[nodiscard]] bool may_run(const Message& order) const {
    const std::string state = site_.state_of(string_of(member(order.at("work"), "source")));
    return state == "approved" || (state != "rejected" && trusts(order));
  }

  /// Nobody fills the disk on behalf of a plan that is not approved.
  [[nodiscard]] std::uint64_t allowance(const Message& head) const {
    const json::object verdict = guarded([&] { return json::object{{"yes", may_run(head)}}; });
    return verdict == json::object{{"yes", true}} ? std::numeric_limits<std::uint64_t>::max() : 0;
  }

  /// Only the words of a UsageError may leave the node. Others can name a path.
  json::object guarded(const std::function<json::object()>& action) const {
    try {
      return action();
    } catch (const UsageError& error) {
      return {{"error", error.what()}};
    } catch (const FormatError& error) {
      return {{"error", fmt::format("the request is malformed: {}", error.what())}};
    } catch (const Error& error) {
      options_.say(error.what());
      return {{"error", kOwnFault}};
    }
  }

  json::object answer(const Message& message) const {
    return guarded([&]() -> json::object {
      const json::value& question = message.at("question");
      if (member(question, "about") == "data") {
        return {{"data", site_.search(array_of(member(question, "tags")))}};
      }
      const std::string source = string_of(member(question, "source"));
      if (const json::value& description = member(question, "description");
          !description.is_null()) {
        submit(message, source, string_of(description));
      }
      return {{"state", site_.state_of(source)}, {"needs_approval", !trusts(message)}};
    });
  }

  void submit(const Message& message, const std::string& source,
              const std::string& description) const {
    if (site_.state_of(source) != "unknown") return;
    const std::string sender = message.text("researcher");
    const json::object plan = site_.submit_plan(source, sender, description);
    if (trusts(message)) return;
    options_.say(
        fmt::format("a plan from {} awaits approval: ripstop node --name {} approve {:.16}", sender,
                    options_.name, text_at(plan, "hash")));
  }

  void take(Message order) {
    const std::string experiment = order.text("experiment");
    const std::string ticket = order.text("ticket");
    drop_if([&](const NodeTask& task) {
      return task.experiment == experiment && task.ticket != ticket;
    });
    if (const auto held = std::ranges::find(tasks_, experiment, &NodeTask::experiment);
        held != tasks_.end()) {
      if (!std::exchange(held->wanted, true) && held->result) uplink_.send(*held->result);
    } else if (order.files.empty() && order.trouble.empty()) {
      hello();  // The hub counts on a task that has been dropped since the last one.
    } else {
      tasks_.push_back({std::move(order), experiment, ticket});
    }
  }

  void drop_if(const std::function<bool(const NodeTask&)>& condition) {
    for (NodeTask& task : tasks_) {
      if (!task.running || !condition(task)) continue;
      host_.end();
      task.wanted = false;
      finish(task, {{"error", "the round went on without it"}});
    }
    tasks_.remove_if(condition);
  }

  NodeTask* running() {
    const auto found = std::ranges::find(tasks_, true, &NodeTask::running);
    return found == tasks_.end() ? nullptr : &*found;
  }

  void go_on() {
    const auto waits = [](const NodeTask& task) {
      return task.wanted && !task.running && !task.result;
    };
    if (std::ranges::any_of(tasks_, waits)) {
      drop_if([](const NodeTask& task) { return task.running && !task.wanted; });
    }
    for (NodeTask& task : tasks_) {
      if (running() != nullptr || !waits(task)) continue;
      if (const json::object failure = guarded([&] { return begin(task); }); !failure.empty()) {
        finish(task, failure);
      }
    }
    idle_ = running() != nullptr ? nullptr : loop_.every(kIdleTime, [this] {
      host_.end();
      drop_if([](const NodeTask& task) { return !task.wanted; });
    });
  }

  /// Throws if the task may not run.
  json::object begin(NodeTask& task) {
    const Message& order = task.order;
    const json::value& work = order.at("work");
    const std::string source = string_of(member(work, "source"));
    const std::string hash = sha256(bytes_of(source));
    task.audited = {{"researcher", order.text("researcher")},
                    {"experiment", task.experiment},
                    {"round", count_of(member(work, "round"))},
                    {"task", bool_of(order.at("trains")) ? "train" : "evaluate"},
                    {"plan", hash}};
    const json::array data = site_.data();
    const auto* chosen = std::ranges::find(data, member(order.at("own"), "data"),
                                           [](const auto& entry) { return member(entry, "id"); });
    if (chosen == data.end()) throw UsageError("it no longer has that data set");
    task.audited["data"] = member(*chosen, "name");
    task.audited["data_id"] = member(*chosen, "id");
    check_approval(order, source, hash);
    if (!order.trouble.empty()) throw UsageError("the model " + order.trouble);

    json::object fields = task.audited;
    fields["settings"] = string_of(member(work, "settings")).substr(0, kMostAuditedBytes);
    site_.audit("run", fields);
    task.update = spool_.new_path();
    json::object files{{"update", task.update.string()}};
    for (const auto& [name, blob] : order.files) files.emplace(name, blob->path.string());
    host_.order(hash, {{"work", work},
                       {"own", order.at("own")},
                       {"trains", order.at("trains")},
                       {"data", *chosen},
                       {"files", files}});
    task.running = true;
    return {};
  }

  void check_approval(const Message& order, const std::string& source, const std::string& hash) {
    if (may_run(order)) return;
    if (site_.state_of(source) == "rejected") throw UsageError("its owner has rejected the plan");
    submit(order, source, "");
    throw UsageError(fmt::format(
        "the plan is not approved. The node's owner can read and approve it with `ripstop node "
        "approve {:.16}`",
        hash));
  }

  void hear(const json::object& frame) {
    NodeTask* task = running();
    if (task == nullptr) return;
    if (!is_modest(frame, kMostReplyBytes)) {
      host_.end();
      crashed(fmt::format("has reported over {} bytes. Give fewer metrics", kMostReplyBytes));
    } else if (const json::value* reply = frame.if_contains("reply")) {
      finish(*task, object_of(*reply));
      go_on();
    } else if (task->wanted && uplink_.backlog() < kMostUnsentProgress) {
      uplink_.send(about(*task, "progress", member(frame, "progress")));
    }
  }

  void crashed(const std::string& how) {
    if (NodeTask* task = running()) finish(*task, {{"error", "the plan's process " + how}});
    go_on();
  }

  static Message about(const NodeTask& task, std::string_view type, const json::value& reply) {
    return {{{"type", type},
             {"experiment", task.experiment},
             {"ticket", task.ticket},
             {"reply", reply}}};
  }

  void finish(NodeTask& task, json::object reply) {
    Files files;
    const bool ran = std::exchange(task.running, false);
    reply = guarded([&] {
      json::object fields = task.audited;
      const json::value* error = reply.if_contains("error");
      if (error != nullptr) fields["message"] = *error;
      site_.audit(error == nullptr ? "done" : (ran ? "fail" : "refuse"), fields);
      if (error == nullptr && bool_of(task.order.at("trains"))) {
        files["update"] = Spool::adopt(task.update);
      }
      return reply;
    });
    std::error_code ignored;
    if (files.empty()) std::filesystem::remove(task.update, ignored);
    options_.say(fmt::format(
        "{}, {} {}: {}", task.experiment,
        text_at(task.audited, "task") == "evaluate" ? "evaluation after round" : "round",
        number_at(task.audited, "round"),
        reply.contains("error") ? text_at(reply, "error") : "done"));
    task.order.files.clear();
    task.result = about(task, "result", reply);
    task.result->files = std::move(files);
    if (task.wanted) uplink_.send(*task.result);
  }

  const NodeOptions& options_;
  EventLoop loop_;
  EventLoop::Watch signals_;
  Profile profile_;
  Fd lock_;
  Site site_;
  Spool spool_;
  std::list<NodeTask> tasks_;  // At most one of each experiment, by age.
  PlanHost host_;
  Uplink uplink_;
  EventLoop::Watch idle_;
  std::string complaint_;
  std::optional<std::string> refusal_;
};

}  // namespace

void run_node(const NodeOptions& options) {
  NodeService(options).run();
}

}  // namespace ripstop::federated
