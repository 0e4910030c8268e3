#include "federated/hub/polls.h"

#include <algorithm>
#include <utility>

#include "ripstop/errors.h"

namespace ripstop::federated {

void Polls::open(ConnectionId asker, const Member& researcher, const Message& question) {
  if (std::ranges::count(polls_, asker, [](const auto& item) { return item.second.asker; }) >=
      kMostOpen) {
    throw FormatError("too many of its questions await their answers");
  }
  const json::array* named = question.at("nodes").if_array();
  std::set<std::string> names;
  for (std::size_t i = 0; named != nullptr && i < named->size(); ++i) {
    if (std::string name = string_of((*named)[i]); floor_.nodes.contains(name)) {
      names.insert(std::move(name));
    }
  }
  const json::object head{{"type", "question"},
                          {"poll", ++opened_},
                          {"researcher", researcher.name},
                          {"local", researcher.local},
                          {"question", question.at("question")}};
  Poll poll{asker, question.text("ticket"), floor_.now + kAnswerTime};
  for (const auto& [node, presence] : floor_.nodes) {
    if (!presence.connection) continue;
    if (named != nullptr && !names.contains(node)) continue;
    poll.awaited[node] = *presence.connection;
    floor_.send(presence.connection, head);
  }
  polls_.emplace(opened_, std::move(poll));
}

void Polls::take_answer(const std::string& node, const Message& answer) {
  const json::object& content = object_of(answer.at("answer"));
  const auto poll = polls_.find(count_of(answer.at("poll")));
  if (poll == polls_.end() || poll->second.awaited.erase(node) == 0) return;
  poll->second.answers[node] = is_modest(content, kMostAnswerBytes)
                                   ? content
                                   : json::object{{"error", "its answer is too long"}};
}

void Polls::advance() {
  std::erase_if(polls_, [this](const auto& item) {
    const Poll& poll = item.second;
    const bool may_come = std::ranges::any_of(poll.awaited, [this](const auto& asked) {
      return floor_.presence(asked.first).connection == asked.second;
    });
    if (may_come && floor_.now < poll.until) return false;
    json::object answers = poll.answers;
    for (const auto& [node, connection] : poll.awaited) {
      if (floor_.presence(node).connection != connection) continue;
      answers[node] = json::object{{"error", "it is connected, but has not answered in time"}};
    }
    floor_.send(poll.asker, {{"type", "outcome"}, {"ticket", poll.ticket}, {"replies", answers}});
    return true;
  });
}

std::optional<Millis> Polls::alarm() const {
  return polls_.empty() ? std::nullopt : std::optional(polls_.begin()->second.until);
}

}  // namespace ripstop::federated
