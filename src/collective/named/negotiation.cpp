#include "collective/named/negotiation.h"

#include <algorithm>
#include <utility>

#include "net/wire.h"
#include "ripstop/errors.h"

namespace ripstop::named {

const Request& Verdict::request() const {
  return **std::ranges::find_if(requests, [](const auto& each) { return each != nullptr; });
}

Negotiation::Negotiation(std::vector<int> ranks, std::size_t cache_slots)
    : ranks_(std::move(ranks)), joined_(ranks_.size()), slots_(cache_slots) {}

Announcement Negotiation::announce(const Request& request) const {
  const auto found = slot_of_.find(wire::encode(request));
  if (found == slot_of_.end()) return request;
  return found->second;
}

std::vector<Verdict> Negotiation::settle(std::vector<News> round, Clock::time_point now) {
  for (std::size_t rank = 0; rank < round.size(); ++rank) {
    for (Announcement& announcement : round[rank]) hear(rank, std::move(announcement), now);
  }
  // Only now may slots change: the whole round was announced against the old ones.
  for (const Verdict& verdict : ready_) remember(verdict);
  return std::exchange(ready_, {});
}

void Negotiation::hear(std::size_t rank, Announcement announcement, Clock::time_point now) {
  const auto* slot = std::get_if<std::uint32_t>(&announcement);
  if (slot != nullptr && (*slot >= slots_.size() || !slots_[*slot])) {
    throw FormatError("a rank has announced an empty slot of the cache");
  }
  auto request = slot != nullptr
                     ? slots_[*slot]
                     : std::make_shared<const Request>(std::get<Request>(std::move(announcement)));
  if (request->kind == Kind::kJoin) {
    joined_[rank] = true;
    for (auto queue = open_.begin(); queue != open_.end();) release(queue++, rank);
  }

  const auto queue = open_.try_emplace(request->name).first;
  std::deque<Verdict>& open = queue->second;
  auto place = std::ranges::partition_point(
      open, [&](const Verdict& each) { return each.requests[rank] != nullptr; });
  if (place == open.end()) {
    place = open.insert(place, {Requests(ranks_.size()), std::vector(ranks_.size(), now)});
  }
  place->requests[rank] = std::move(request);
  place->heard[rank] = now;
  place->cached = place->cached && slot != nullptr;
  release(queue, rank);
}

bool Negotiation::awaits(const Verdict& open, std::size_t rank) const {
  return !open.requests[rank] && !joined_[rank];
}

void Negotiation::release(Queues::iterator queue, std::size_t last) {
  for (std::deque<Verdict>& open = queue->second; !open.empty(); open.pop_front()) {
    Verdict& next = open.front();
    const bool is_join = next.request().kind == Kind::kJoin;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (is_join ? !next.requests[rank] : awaits(next, rank)) return;
    }
    if (is_join) joined_.assign(ranks_.size(), false);
    next.last = last;
    next.objection = objection_to(next.requests, ranks_);
    ready_.push_back(std::move(next));
  }
  open_.erase(queue);
}

void Negotiation::remember(const Verdict& verdict) {
  const auto& first = verdict.requests.front();
  const auto same = [&](const auto& each) { return each && *each == *first; };
  if (verdict.cached || slots_.empty() || !std::ranges::all_of(verdict.requests, same)) return;
  if (!slot_of_.try_emplace(wire::encode(*first), next_slot_).second) return;
  if (slots_[next_slot_]) slot_of_.erase(wire::encode(*slots_[next_slot_]));
  slots_[next_slot_] = first;
  next_slot_ = (next_slot_ + 1) % slots_.size();
}

Negotiation::Attendance Negotiation::attendance(const std::string& name) const {
  Attendance result;
  const auto queue = open_.find(name);
  for (std::size_t rank = 0; queue != open_.end() && rank < ranks_.size(); ++rank) {
    const Verdict& open = queue->second.front();
    if (open.requests[rank]) result.present.push_back(ranks_[rank]);
    if (awaits(open, rank)) result.missing.push_back(ranks_[rank]);
  }
  return result;
}

}  // namespace ripstop::named
