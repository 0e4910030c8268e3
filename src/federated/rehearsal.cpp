#include "federated/rehearsal.h"

#include <map>
#include <utility>

#include "federated/aggregation.h"
#include "federated/hub/dispatcher.h"
#include "federated/node/clearance.h"
#include "federated/update_check.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr ConnectionId kResearcherLink = 0;

class Rehearsal {
 public:
  Rehearsal(json::object round, const Files& parts, const Spool& spool) : spool_(spool) {
    for (const auto& node : object_of(round["nodes"])) {
      nodes_.emplace_back(node.key());
      hub_.connect(nodes_.size(), {nodes_.back()});
      hub_.receive(nodes_.size(), {{{"type", "hello"}, {"tasks", json::object{}}}});
    }
    round["ticket"] = "rehearsal";
    round["patience_s"] = 1;
    json::object& ids = round["parts"].emplace_object();
    for (const auto& [name, blob] : parts) ids[name] = blob->id;
    hub_.connect(kResearcherLink, {"researcher", Role::kResearcher});
    hub_.receive(kResearcherLink, {std::move(round), parts});
    carry_out();
  }

  Message run(const std::filesystem::path& folder, const VirtualWork& work) {
    json::object orders;
    for (const auto& [link, task] : tasks_)
      orders[nodes_[link - 1]] = order_for(task, spool_.new_path());
    const json::object replies = outcome_ ? json::object() : work(orders);
    for (const auto& [link, task] : tasks_) {
      const std::string& node = nodes_[link - 1];
      Message result{task.head};
      result.head["type"] = "result";
      result.head["reply"] = replies.at(node);
      if (!object_of(replies.at(node)).contains("error")) {
        const std::string path = string_of(member(member(orders[node], "files"), "update"));
        clear(Clearance({}, PrivacyLedger(folder), node, task.head), task, path, result);
      }
      hub_.receive(link, result);
    }
    while (!outcome_) carry_out();
    return *outcome_;
  }

 private:
  void clear(const Clearance& clearance, const Message& task, const std::string& path,
             Message& result) const {
    try {
      const Blob update = bool_of(task.at("trains")) ? Spool::adopt(path) : nullptr;
      const Clearance::Cleared cleared =
          clearance.clear(object_of(result.at("reply")), update, task.files.at(kModelPart), spool_);
      result.head["reply"] = cleared.reply;
      if (cleared.update) result.files["update"] = cleared.update;
    } catch (const UsageError& error) {
      result.head["reply"] = json::object{{"error", error.what()}};
    }
  }

  void carry_out() {
    for (Effect& effect : hub_.take_effects()) {
      if (const auto* check = std::get_if<Check>(&effect)) {
        hub_.checked(check->round, check->node, fault_in(check->update, check->model));
      } else if (const auto* reduce = std::get_if<Reduce>(&effect)) {
        hub_.reduced(reduce->round, aggregate(reduce->aggregation, spool_), "");
      } else if (auto* send = std::get_if<Send>(&effect)) {
        if (send->to == kResearcherLink) outcome_ = send->message;
        if (send->message.type() == "task") tasks_[send->to] = std::move(send->message);
      }
    }
  }

  const Spool& spool_;
  Dispatcher hub_;
  std::vector<std::string> nodes_;  // By link, from 1.
  std::map<ConnectionId, Message> tasks_;
  std::optional<Message> outcome_;
};

}  // namespace

Message rehearse(json::object round, const Files& parts, const Spool& spool,
                 const std::filesystem::path& folder, const VirtualWork& work) {
  return Rehearsal(std::move(round), parts, spool).run(folder, work);
}

}  // namespace ripstop::federated
