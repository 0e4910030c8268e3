#include "report/timeline.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "cluster/event_log.h"
#include "report/events.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr double kLatestTime = 1e11;  // In the year 5138.
constexpr double kLargestCount = 1e18;
constexpr std::size_t kMostTextBytes = 4000;

bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// Keeps both ends, since a traceback has its point in the last line.
std::string clipped(std::string_view text) {
  if (text.size() <= kMostTextBytes) return std::string(text);
  constexpr std::size_t kHalf = kMostTextBytes / 2;
  return std::string(text.substr(0, kHalf)) + " [...] " +
         std::string(text.substr(text.size() - kHalf));
}

/// Zero if the key is missing or makes no sense.
double count_at(const json::object& event, std::string_view key) {
  const double count = number_at(event, key);
  return count >= 0 && count <= kLargestCount ? count : 0;
}

std::uint64_t whole_at(const json::object& event, std::string_view key) {
  return static_cast<std::uint64_t>(count_at(event, key));
}

/// Appends up to `most` evenly spaced items, with the first and the last among them.
template <class T>
void append_thinned(std::vector<T>& result, const std::vector<T>& items, std::size_t most) {
  for (std::size_t i = 0; i < std::min(most, items.size()); ++i) {
    result.push_back(items[items.size() <= most ? i : i * (items.size() - 1) / (most - 1)]);
  }
}

}  // namespace

void Timeline::take(const json::object& event) {
  const std::string_view name = text_at(event, "event");
  const double time = number_at(event, "time");
  if (name.empty() || !(time >= 0 && time <= kLatestTime)) {
    throw FormatError("an event lacks its name or its time");
  }
  if (name == "start") {
    end_launch();
    ++launch_;
    federated_ = event.contains("federated");
  } else if (first_time_) {
    now_s_ += std::max(0.0, time - last_time_);  // A clock can be set back.
  }
  first_time_ = first_time_.value_or(time);
  last_time_ = time;

  if (name == "step") {
    take_step(event);
  } else if (name == "join") {
    const std::uint64_t worker = whole_at(event, "worker");
    present_.try_emplace(worker, Stay{launch_, worker, now_s_, now_s_});
    mark(name, event);
  } else if (name == "leave") {
    take_leave(whole_at(event, "worker"), event);
  } else if (const auto state = final_state_after(name)) {
    ending_ = std::string(*state);
    message_ = clipped(text_at(event, "message"));
    mark(name, event);
  } else if (among(name, {"start", "resume", "rollback", "checkpoint", "warning", "takeover",
                          "pause", "continue"})) {
    mark(name, event);
  }
}

void Timeline::take_step(const json::object& event) {
  const std::optional<double> from_s = std::exchange(last_step_s_, now_s_);
  if (!from_s) return;
  const double workers = count_at(event, "workers");
  steps_.push_back(
      {*from_s, now_s_, now_s_ - *from_s, count_at(event, "samples"), workers, workers});
}

void Timeline::take_leave(std::uint64_t worker, const json::object& event) {
  // A worker can fail before it has joined.
  Stay stay = present_.try_emplace(worker, Stay{launch_, worker, now_s_, now_s_}).first->second;
  present_.erase(worker);
  stay.to_s = now_s_;
  stay.cause = clipped(text_at(event, "cause"));
  stay.message = clipped(text_at(event, "message"));
  stay.lost = !among(stay.cause, {"finished", "scale", "signal"});
  if (stay.cause != "finished") mark(stay.lost ? "loss" : "leave", event);
  past_.push_back(std::move(stay));
}

void Timeline::mark(std::string_view kind, const json::object& event) {
  json::object mark{{"number", marked_++},
                    {"kind", kind},
                    {"time", last_time_},
                    {"at_s", now_s_},
                    {"launch", launch_}};
  for (const std::string_view key : {"step", "from_step", "worker", "workers", "pid"}) {
    if (event.contains(key)) mark[key] = whole_at(event, key);
  }
  for (const std::string_view key : {"cause", "host", "message", "traceback"}) {
    if (event.contains(key)) mark[key] = clipped(text_at(event, key));
  }
  marks_[std::string(kind)].push_back(std::move(mark));
}

void Timeline::end_launch() {
  for (auto& [worker, stay] : std::exchange(present_, {})) {
    stay.to_s = now_s_;
    past_.push_back(std::move(stay));
  }
  last_step_s_.reset();
  ending_.reset();
  message_.clear();
}

void Timeline::describe(json::object& report) const {
  report["first_time"] = first_time_ ? json::value(*first_time_) : json::value();
  report["last_time"] = first_time_ ? json::value(last_time_) : json::value();
  report["running_s"] = now_s_;
  report["message"] = message_;
  report["federated"] = federated_;
  json::object counts;
  std::vector<json::object> shown;
  for (const auto& [kind, marks] : marks_) {
    counts[kind] = marks.size();
    append_thinned(shown, marks, kMostMarks);
  }
  std::ranges::sort(shown, {}, [](const json::object& mark) { return number_at(mark, "number"); });
  report["marks"] = json::array(shown.begin(), shown.end());
  report["counts"] = std::move(counts);
  describe_stays(report);
  describe_periods(report);
}

void Timeline::describe_stays(json::object& report) const {
  // Thinned apart, so that a few losses are not hidden by many workers that came and went.
  std::array<std::vector<Stay>, 2> groups;
  for (const Stay& stay : past_) groups.at(stay.lost ? 1 : 0).push_back(stay);
  for (const auto& [worker, stay] : present_) groups[0].emplace_back(stay).to_s = now_s_;
  std::vector<Stay> shown;
  for (const auto& group : groups) append_thinned(shown, group, kMostStays);
  std::ranges::sort(shown, {}, [](const Stay& stay) {
    return std::tuple(stay.launch, stay.from_s, stay.worker);
  });

  json::array stays;
  std::vector<double> free_from_s;  // By lane. A replacement takes the place that was left.
  for (const Stay& stay : shown) {
    auto lane = std::ranges::find_if(free_from_s, [&](double at_s) { return at_s <= stay.from_s; });
    if (lane == free_from_s.end()) lane = free_from_s.insert(lane, 0);
    *lane = stay.to_s;
    stays.emplace_back(json::object{{"launch", stay.launch},
                                    {"worker", stay.worker},
                                    {"from_s", stay.from_s},
                                    {"to_s", stay.to_s},
                                    {"lane", lane - free_from_s.begin()},
                                    {"lost", stay.lost},
                                    {"cause", stay.cause},
                                    {"message", stay.message}});
  }
  report["stays"] = std::move(stays);
  report["all_stays"] = past_.size() + present_.size();
}

void Timeline::describe_periods(json::object& report) const {
  // Any two neighbouring periods span more than this.
  const double width_s = 2 * now_s_ / kMostPeriods;
  std::vector<Period> merged;
  double busy_s = 0;
  double samples = 0;
  for (const Period& step : steps_) {
    busy_s += step.busy_s;
    samples += step.samples;
    // A stall gets a period of its own, and so stays visible.
    if (merged.empty() || step.to_s - merged.back().from_s > width_s) {
      merged.push_back(step);
      continue;
    }
    Period& period = merged.back();
    period.to_s = step.to_s;
    period.busy_s += step.busy_s;
    period.samples += step.samples;
    period.fewest_workers = std::min(period.fewest_workers, step.fewest_workers);
    period.most_workers = std::max(period.most_workers, step.most_workers);
  }
  json::array periods;
  for (const Period& period : merged) {
    if (period.busy_s == 0) continue;
    periods.emplace_back(json::array{period.from_s, period.to_s, period.samples / period.busy_s,
                                     period.fewest_workers, period.most_workers});
  }
  report["periods"] = std::move(periods);
  report["samples_per_s"] = busy_s > 0 ? json::value(samples / busy_s) : json::value();
}

}  // namespace ripstop
