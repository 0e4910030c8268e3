#include "report/curves.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace ripstop {
namespace {

constexpr std::size_t kMostNameBytes = 200;
constexpr double kLargest = 1e300;  // Leaves room for sums and differences.
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

}  // namespace

void Curves::take(const Measurement& measurement) {
  if (course_.follow(measurement)) forget_after(measurement.before);
  Job& job = jobs_[measurement.job];
  Phase& phase = measurement.training ? job.training : job.validation;
  for (const auto& [whole_name, number] : measurement.values) {
    const std::string_view name = whole_name.substr(0, kMostNameBytes);
    auto curve = phase.find(name);
    if (curve == phase.end()) {
      const std::size_t others = phase.size() - phase.count("loss") - phase.count("accuracy");
      if (others == kMostNames && name != "loss" && name != "accuracy") {
        left_out_ = true;
        continue;
      }
      curve = phase.try_emplace(std::string(name)).first;
    }
    std::vector<Point>& points = curve->second;
    if (!points.empty() && points.back().position == measurement.after) points.pop_back();
    points.push_back({measurement.after,
                      std::isfinite(number) ? std::clamp(number, -kLargest, kLargest) : kNan});
  }
}

void Curves::forget_after(const Position& position) {
  for (auto& [number, job] : jobs_) {
    for (Phase* phase : {&job.training, &job.validation}) {
      for (auto& [name, points] : *phase) {
        while (!points.empty() && points.back().position > position) points.pop_back();
      }
      std::erase_if(*phase, [](const auto& curve) { return curve.second.empty(); });
    }
  }
}

void Curves::describe(json::object& report) const {
  json::array jobs;
  std::uint64_t all_steps = 0;
  bool left_out = left_out_;
  for (const auto& [number, job] : jobs_) {
    if (job.training.empty() && job.validation.empty()) continue;
    const auto loss = job.training.find("loss");
    const auto steps = loss == job.training.end() ? 0 : loss->second.back().position.steps_done;
    all_steps += steps;
    if (jobs.size() == kMostJobs) {
      left_out = true;
      continue;
    }
    jobs.emplace_back(json::object{{"steps", steps},
                                   {"training", describe(job.training)},
                                   {"validation", describe(job.validation)}});
  }
  report["steps"] = all_steps;
  report["jobs"] = std::move(jobs);
  report["curves_left_out"] = left_out;
}

json::object Curves::describe(const Phase& phase) {
  json::object curves;
  for (const auto& [name, points] : phase) {
    const std::size_t width = (points.size() + kMostBuckets - 1) / kMostBuckets;
    json::array buckets;
    std::size_t not_finite = 0;
    for (std::size_t first = 0; first < points.size(); first += width) {
      const auto bucket = std::span(points).subspan(first, std::min(width, points.size() - first));
      double sum = 0;
      double lowest = kNan;
      double highest = kNan;
      std::size_t finite = 0;
      for (const Point& point : bucket) {
        if (std::isnan(point.value)) continue;
        sum += point.value;
        lowest = std::fmin(lowest, point.value);
        highest = std::fmax(highest, point.value);
        ++finite;
      }
      not_finite += bucket.size() - finite;
      buckets.emplace_back(
          json::array{bucket.front().position.steps_done, bucket.back().position.steps_done,
                      finite == 0 ? kNan : sum / static_cast<double>(finite), lowest, highest});
    }
    json::object& curve = curves[name].emplace_object();
    curve["last"] = points.back().value;
    curve["not_finite"] = not_finite;
    curve["buckets"] = std::move(buckets);
  }
  return curves;
}

}  // namespace ripstop
