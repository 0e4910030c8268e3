#include "coordinator/roster.h"

#include <algorithm>

namespace ripstop {

std::vector<WorkerId> Roster::in(Stage stage) const {
  std::vector<WorkerId> workers;
  for (const auto& [id, seat] : seats_) {
    if (seat.stage == stage) workers.push_back(id);
  }
  return workers;
}

std::uint64_t Roster::joined_count() const {
  return static_cast<std::uint64_t>(
      std::ranges::count_if(seats_, [](const auto& item) { return item.second.joined; }));
}

void Roster::set_target(std::uint32_t workers) {
  target_ = workers;
  retired_ = finished_ = failed_starts_ = killed_starts_ = 0;
}

std::vector<WorkerId> Roster::staff() {
  std::vector<Seat*> staying;
  for (auto& [id, seat] : seats_) {
    const bool works = seat.stage != Stage::kExiting && seat.stage != Stage::kMonitor;
    if (works && seat.leaving.empty()) staying.push_back(&seat);
  }
  std::ranges::stable_partition(staying, &Seat::joined);
  for (std::size_t i = target_; i < staying.size(); ++i) staying[i]->leaving = "scale";

  const std::uint32_t seats = target_ - std::min(retired_, target_);
  const std::uint32_t wanted = finished_ < seats ? seats - finished_ : std::min(seats, 1U);
  std::vector<WorkerId> spawned;
  while (staying.size() + spawned.size() < wanted) spawned.push_back(spawn(Stage::kStarting));
  return spawned;
}

WorkerId Roster::spawn(Stage stage) {
  seats_[++last_id_].stage = stage;
  effects_.emplace_back(Spawn{last_id_});
  return last_id_;
}

void Roster::join(WorkerId worker) {
  Seat& seat = at(worker);
  if (std::exchange(seat.joined, true)) return;
  failed_starts_ = killed_starts_ = 0;
  effects_.emplace_back(Event{"join",
                              {{"worker", worker},
                               {"pid", seat.pid},
                               {"workers", joined_count()},
                               {"generation", ++generation_}}});
}

void Roster::log_departure(WorkerId worker, std::string_view cause, const std::string& message,
                           const std::string& details) {
  Seat& seat = at(worker);
  if (std::exchange(seat.joined, false)) ++generation_;
  if (leader_ == worker) leader_.reset();
  json::object fields{{"worker", worker},
                      {"pid", seat.pid},
                      {"cause", cause},
                      {"workers", joined_count()},
                      {"generation", generation_}};
  if (!message.empty()) fields["message"] = message;
  if (!details.empty()) fields["traceback"] = details;
  effects_.emplace_back(Event{"leave", std::move(fields)});
}

void Roster::retire() {
  ++retired_;
}

void Roster::count_finished() {
  ++finished_;
}

void Roster::count_false_start(bool by_signal) {
  // Each worker gets a second try after an error. Signals mostly come from outside, and say less
  // about the script.
  const bool hopeless =
      by_signal ? ++killed_starts_ > (2 * target_) + 8 : ++failed_starts_ > target_;
  if (!hopeless) return;
  retire();
  if (joined_count() == 0) return;
  effects_.emplace_back(Event{"warning",
                              {{"message",
                                "new workers keep ending before they join, so the last one is not "
                                "replaced. Remove the cause, then use `ripstop scale`."}}});
}

void Roster::appoint(WorkerId worker) {
  if (leader_ == worker) return;
  // A worker whose process does not exist yet will learn its part from its Welcome.
  if (leader_ && at(*leader_).pid != 0) effects_.emplace_back(Send{*leader_, Lead{false}});
  leader_ = worker;
  if (at(worker).pid != 0) effects_.emplace_back(Send{worker, Lead{true}});
}

void Roster::elect() {
  if (leader_ && at(*leader_).joined) return;
  const auto oldest =
      std::ranges::find_if(seats_, [](const auto& item) { return item.second.joined; });
  if (oldest != seats_.end()) appoint(oldest->first);
}

}  // namespace ripstop
