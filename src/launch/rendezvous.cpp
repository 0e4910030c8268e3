#include "launch/rendezvous.h"

#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace ripstop::launch {

void Rendezvous::receive(LinkId link, const ToServer& message) {
  if (const auto* request = std::get_if<Arrive>(&message)) arrive(link, *request);
  const std::optional<WorkerId> id = id_at(link);
  if (!id) return;
  Guest& guest = guests_.at(*id);
  guest.silence = {};
  if (const auto* post = std::get_if<Post>(&message); post != nullptr && guest.rank) {
    tell_seated(*post);
  }
}

void Rendezvous::arrive(LinkId link, const Arrive& request) {
  hang_up(link);
  remove(request.id);  // An earlier program of the same rank.
  guests_[request.id] = {.link = link, .request = request};
  ids_[link] = request.id;
  if (!closed_.empty()) return answer(request.id, Refused{closed_});
  if (request.size == 0) return;

  std::vector<WorkerId> ranks;
  std::vector<std::string> hosts;
  for (WorkerId rank = 0; rank < request.size; ++rank) {
    if (!waits(rank)) return;
    const Arrive& other = guests_.at(rank).request.value();
    if (other.size != request.size) {
      return close(fmt::format("rank {} is one of {}, but rank {} is one of {}.", rank, other.size,
                               request.id, request.size));
    }
    ranks.push_back(rank);
    hosts.push_back(other.host);
  }
  seat(ranks, places_on(hosts));
}

void Rendezvous::hang_up(LinkId link) {
  if (const std::optional<WorkerId> id = id_at(link)) remove(*id);
}

void Rendezvous::remove(WorkerId id) {
  auto node = guests_.extract(id);
  if (!node) return;
  ids_.erase(node.mapped().link);
  unseat(node.mapped());
}

void Rendezvous::unseat(Guest& guest) {
  const std::optional<std::uint32_t> rank = std::exchange(guest.rank, {});
  if (rank && !std::exchange(broken_, true)) {
    tell_seated(Broken{fmt::format("rank {} died or left.", *rank)});
  }
}

void Rendezvous::tick(Millis elapsed) {
  std::string overdue;
  for (auto& [id, guest] : guests_) {
    guest.silence += elapsed;
    guest.waited += elapsed;
    if (guest.request && guest.request->size > 0 && guest.waited > guest.request->timeout) {
      overdue = absentees(*guest.request);
    }
  }
  if (!overdue.empty()) close(overdue);
}

std::string Rendezvous::absentees(const Arrive& request) const {
  std::vector<std::string> absent;
  for (WorkerId rank = 0; rank < request.size; ++rank) {
    if (!waits(rank)) absent.push_back(fmt::format("rank {}", rank));
  }
  return fmt::format(
      "{} did not call init within {:g} s. If that takes longer, set HOROVOD_START_TIMEOUT.",
      fmt::join(absent, ", "), std::chrono::duration<double>(request.timeout).count());
}

void Rendezvous::seat(const std::vector<WorkerId>& ids, const std::vector<Place>& places) {
  broken_ = false;
  for (auto& [id, guest] : guests_) guest.rank.reset();
  for (const Place& place : places) {
    answer(ids[place.rank], Seated{place});
    guests_.at(ids[place.rank]).rank = place.rank;
  }
}

void Rendezvous::answer(WorkerId id, const ToClient& message) {
  Guest& guest = guests_.at(id);
  guest.request.reset();
  send_(guest.link, message);
}

void Rendezvous::tell_seated(const ToClient& message) const {
  for (const auto& [id, guest] : guests_) {
    if (guest.rank) send_(guest.link, message);
  }
}

void Rendezvous::close(const std::string& reason) {
  if (closed_.empty()) closed_ = reason;
  for (const auto& [id, guest] : guests_) {
    if (guest.request) answer(id, Refused{closed_});
  }
}

std::optional<WorkerId> Rendezvous::id_at(LinkId link) const {
  const auto found = ids_.find(link);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

bool Rendezvous::waits(WorkerId id) const {
  const auto found = guests_.find(id);
  return found != guests_.end() && found->second.request.has_value();
}

Millis Rendezvous::silence_of(WorkerId id) const {
  const auto found = guests_.find(id);
  return found == guests_.end() ? Millis{0} : found->second.silence;
}

}  // namespace ripstop::launch
