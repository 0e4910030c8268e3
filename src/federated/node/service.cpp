#include "federated/node/service.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "base/hash.h"
#include "cluster/control.h"
#include "federated/chores.h"
#include "federated/method.h"
#include "federated/node/clearance.h"
#include "federated/node/plan_host.h"
#include "federated/node/site.h"
#include "federated/secure/participant.h"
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
  enum class Stage : std::uint8_t { kWaiting, kRunning, kClearing, kDone };

  Message order;
  std::string experiment;
  std::string ticket;
  std::uint64_t serial = 0;
  /// The hub has asked for it over this connection. If not, it may be of no use to anyone.
  bool wanted = true;
  Stage stage = Stage::kWaiting;
  std::filesystem::path update;
  json::object audited;
  std::optional<Clearance> clearance;
  Message result;
  std::shared_ptr<Participant> participant;  ///< Only the chores' thread uses it.
};
using Stage = NodeTask::Stage;

/// All that the nodes of a secure sum must have been given alike.
std::string digest_of(const Message& order) {
  const Mapping model(open_blob(*order.files.at(kModelPart), O_RDONLY), Mapping::Access::kRead);
  return sha256(bytes_of(to_text(json::array{order.at("experiment"), order.at("ticket"),
                                             order.at("work"), sha256(model.bytes())})));
}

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
                 .closed = [this](const WebSocket::Closure& closure) { closed(closure); }}),
        chores_(loop_) {}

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
    } else if (type == "secure") {
      take_part(message);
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

  json::object guarded(const std::function<json::object()>& action) const {
    try {
      return action();
    } catch (const Error&) {
      return {{"error", words_for(std::current_exception())}};
    }
  }

  /// Only the words of a UsageError may leave the node. Others can name a path.
  std::string words_for(const std::exception_ptr& failure) const {
    try {
      std::rethrow_exception(failure);
    } catch (const UsageError& error) {
      return error.what();
    } catch (const FormatError& error) {
      return fmt::format("the request is malformed: {}", error.what());
    } catch (const std::exception& error) {
      options_.say(error.what());
      return std::string(kOwnFault);
    }
  }

  /// Runs `work` on the chores' thread. Then, if the task is still there, runs what that returns,
  /// or `fail` with the words for what it has thrown.
  using Sequel = std::function<void(NodeTask&)>;
  void aside(const NodeTask& task, std::function<Sequel(const std::stop_token&)> work,
             std::function<void(NodeTask&, const std::string&)> fail) {
    chores_.add([this, serial = task.serial, work = std::move(work),
                 fail = std::move(fail)](const std::stop_token& stop) -> Chores::Sequel {
      Sequel sequel;
      try {
        sequel = work(stop);
      } catch (const std::exception&) {
        sequel = [this, fail, failure = std::current_exception()](NodeTask& failed) {
          fail(failed, words_for(failure));
        };
      }
      return [this, serial, sequel] {
        const auto held = std::ranges::find(tasks_, serial, &NodeTask::serial);
        if (held != tasks_.end()) sequel(*held);
      };
    });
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
      if (!std::exchange(held->wanted, true) && held->stage == Stage::kDone) {
        uplink_.send(held->result);
      }
    } else if (order.files.empty() && order.trouble.empty()) {
      hello();  // The hub counts on a task that has been dropped since the last one.
    } else {
      tasks_.push_back({std::move(order), experiment, ticket, ++taken_});
    }
  }

  void drop_if(const std::function<bool(const NodeTask&)>& condition) {
    for (NodeTask& task : tasks_) {
      const bool is_at_work = task.stage == Stage::kRunning || task.stage == Stage::kClearing;
      if (!is_at_work || !condition(task)) continue;
      if (task.stage == Stage::kRunning) host_.end();
      task.wanted = false;
      finish(task, {{"error", "the round went on without it"}});
    }
    tasks_.remove_if(condition);
  }

  NodeTask* running() {
    const auto found = std::ranges::find(tasks_, Stage::kRunning, &NodeTask::stage);
    return found == tasks_.end() ? nullptr : &*found;
  }

  void go_on() {
    const auto waits = [](const NodeTask& task) {
      return task.wanted && task.stage == Stage::kWaiting;
    };
    if (std::ranges::any_of(tasks_, waits)) {
      drop_if([](const NodeTask& task) { return task.stage == Stage::kRunning && !task.wanted; });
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
    task.audited["secagg"] = order.head.contains("secure_nodes");
    task.clearance.emplace(site_.policy(), site_.ledger(), Site::account_of(*chosen), order.head);
    check_approval(order, source, hash);
    if (!order.trouble.empty()) throw UsageError("the model " + order.trouble);
    if (!order.files.contains(kModelPart)) throw FormatError("it has no model");
    // Controls differ by node, and could make all other updates of a sum predictable.
    if (order.head.contains("secure_nodes") && order.files.size() > 1) {
      throw FormatError("a task for a secure sum has more than the model");
    }

    json::object fields = task.audited;
    fields["settings"] = string_of(member(work, "settings")).substr(0, kMostAuditedBytes);
    site_.audit("run", fields);
    task.update = spool_.new_path();
    json::object for_plan = order_for(order, task.update);
    for_plan["data"] = *chosen;
    host_.order(hash, for_plan);
    task.stage = Stage::kRunning;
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
      if (object_of(*reply).contains("error")) {
        finish(*task, object_of(*reply));
      } else {
        clear(*task, object_of(*reply));
      }
      go_on();
    } else if (const json::value* outline = frame.if_contains("outline")) {
      admit(*task, object_of(*outline));
    } else if (task->wanted && task->clearance->tells_progress() &&
               uplink_.backlog() < kMostUnsentProgress) {
      uplink_.send(about(*task, "progress", member(frame, "progress")));
    }
  }

  /// Spares the work that could not be cleared afterwards.
  void admit(NodeTask& task, const json::object& outline) {
    const json::object refusal = guarded([&] {
      task.clearance->admit(outline);
      return json::object();
    });
    if (refusal.empty()) return;
    host_.end();
    task.stage = Stage::kWaiting;
    finish(task, refusal);
    go_on();
  }

  void clear(NodeTask& task, const json::object& reply) {
    task.stage = Stage::kClearing;
    const auto work = [this, reply, order = task.order, path = task.update,
                       clearance = *task.clearance](const std::stop_token& stop) -> Sequel {
      const Blob update = bool_of(order.at("trains")) ? Spool::adopt(path) : nullptr;
      const auto cleared = clearance.clear(reply, update, order.files.at(kModelPart), spool_, stop);
      std::shared_ptr<Participant> participant;
      if (const Policy& policy = clearance.policy(); cleared.summand) {
        participant = std::make_shared<Participant>(
            profile_.identity(),
            Participant::Conditions{digest_of(order), policy.min_group, policy.peers},
            *cleared.summand);
      }
      return [this, cleared, participant](NodeTask& done) {
        done.update.clear();  // Its Blob has it now.
        if (finish(done, cleared.reply, cleared.update)) done.participant = participant;
      };
    };
    aside(task, work, [this](NodeTask& failed, const std::string& words) {
      finish(failed, {{"error", words}});
    });
  }

  void take_part(const Message& request) {
    const auto task = std::ranges::find(tasks_, request.text("experiment"), &NodeTask::experiment);
    // The hub counts on a task that has been dropped since the last hello.
    if (task == tasks_.end() || task->ticket != request.text("ticket")) return hello();
    task->wanted = true;
    const auto refuse = [this, head = request.head](NodeTask&, const std::string& words) {
      Message answer{head};
      answer.head.erase("content");
      answer.head["error"] = words;
      uplink_.send(std::move(answer));
    };
    if (!task->participant) return refuse(*task, "it has no update for a secure sum");
    const auto work = [this, request, own = task->participant](const std::stop_token& stop) {
      return [this, answer = own->answer(request, spool_, stop)](NodeTask& asked) {
        if (const std::string_view error = text_at(answer.head, "error"); !error.empty()) {
          record(asked, "refuse", {{"error", error}});
        } else if (answer.text("phase") == name_of(Phase::kReveal)) {
          guarded([&] {
            site_.audit("reveal", asked.audited);
            return json::object();
          });
        }
        uplink_.send(answer);
      };
    };
    aside(*task, work, refuse);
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

  /// In the audit log and the output. Returns `reply`, or an error if it cannot.
  json::object record(const NodeTask& task, std::string_view event, const json::object& reply) {
    json::object recorded = guarded([&] {
      json::object fields = task.audited;
      if (reply.contains("error")) fields["message"] = reply.at("error");
      if (reply.contains("epsilon")) fields["epsilon"] = reply.at("epsilon");
      site_.audit(event, fields);
      return reply;
    });
    options_.say(fmt::format(
        "{}, {} {}: {}", task.experiment,
        text_at(task.audited, "task") == "evaluate" ? "evaluation after round" : "round",
        number_at(task.audited, "round"),
        recorded.contains("error") ? text_at(recorded, "error") : "done"));
    return recorded;
  }

  /// Returns whether it has succeeded.
  bool finish(NodeTask& task, json::object reply, const Blob& update = nullptr) {
    const bool ran = std::exchange(task.stage, Stage::kDone) != Stage::kWaiting;
    reply = record(task, !reply.contains("error") ? "done" : (ran ? "fail" : "refuse"), reply);
    const bool succeeded = !reply.contains("error");
    std::error_code ignored;
    std::filesystem::remove(task.update, ignored);
    task.order.files.clear();
    task.result = about(task, "result", reply);
    if (succeeded && update) task.result.files["update"] = update;
    if (task.wanted) uplink_.send(task.result);
    return succeeded;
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
  std::uint64_t taken_ = 0;
  Chores chores_;  // Last, since its thread uses the others.
};

}  // namespace

void run_node(const NodeOptions& options) {
  NodeService(options).run();
}

}  // namespace ripstop::federated
