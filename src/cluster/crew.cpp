#include "cluster/crew.h"

#include <algorithm>
#include <set>

#include "base/overloaded.h"

namespace ripstop {

bool Crew::started(WorkerId worker, int pid) {
  const auto hand = hands_.find(worker);
  if (hand != hands_.end()) hand->second.survivor.pid = pid;
  return hand != hands_.end();
}

void Crew::note(WorkerId worker, const ToCoordinator& message) {
  const auto found = hands_.find(worker);
  if (found == hands_.end()) return;
  Hand& hand = found->second;
  hand.survivor.has_state |= is_any<Arrive>(message);
  hand.survivor.leaving |= is_any<Leave>(message);
  hand.exchanging &= !is_any<Exchanged, ExchangeFailed>(message);
  if (is_any<Finished, Failed>(message)) forget(worker);
}

void Crew::note(WorkerId worker, const ToWorker& message) {
  const auto found = hands_.find(worker);
  if (found == hands_.end()) return;
  Hand& hand = found->second;
  if (const auto* welcome = std::get_if<Welcome>(&message)) {
    hand.welcomed = true;
    hand.survivor.monitor = welcome->monitor;
  }
  const auto* route = std::get_if<Route>(&message);
  if (!is_any<Post, Lead>(message)) {
    hand.exchanging = is_any<Exchange>(message) || (route != nullptr && route->spans_hosts());
  }
  if (is_any<Dismiss>(message)) forget(worker);
}

std::uint32_t Crew::assign_slot(WorkerId worker) {
  std::set<std::uint32_t> taken;
  for (const auto& [id, hand] : hands_) {
    if (hand.slot && !hand.survivor.leaving) taken.insert(*hand.slot);
  }
  std::uint32_t slot = 0;
  while (taken.contains(slot)) ++slot;
  const auto hand = hands_.find(worker);
  if (hand != hands_.end() && !hand->second.survivor.monitor) hand->second.slot = slot;
  return slot;
}

std::vector<WorkerId> Crew::abandon_newcomers() {
  std::vector<WorkerId> workers;
  std::erase_if(hands_, [&](const auto& item) {
    if (!item.second.welcomed) workers.push_back(item.first);
    return !item.second.welcomed;
  });
  return workers;
}

std::vector<Survivor> Crew::survivors() const {
  std::vector<Survivor> survivors;
  survivors.reserve(hands_.size());
  for (const auto& [worker, hand] : hands_) survivors.push_back(hand.survivor);
  return survivors;
}

bool Crew::exchanging() const {
  return std::ranges::any_of(hands_, [](const auto& item) { return item.second.exchanging; });
}

}  // namespace ripstop
