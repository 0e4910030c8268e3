#include "collective/named/stall_watch.h"

#include <algorithm>
#include <cstdio>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

constexpr std::size_t kMostLabels = 6;
/// A rank that lives answers a round well within this, even if it is idle.
constexpr Seconds kAnswerTime{1};

/// The labels of operations, by the ranks that they wait for.
using Stalls = std::map<std::vector<int>, std::vector<std::string>>;

std::string describe(const Stalls& stalls) {
  std::vector<std::string> parts;
  for (const auto& [missing, labels] : stalls) {
    const auto shown = std::span(labels).first(std::min(labels.size(), kMostLabels));
    const std::size_t more = labels.size() - shown.size();
    parts.push_back(fmt::format("{} {} not submitted {}{}", list_ranks(missing),
                                missing.size() > 1 ? "have" : "has", fmt::join(shown, ", "),
                                more > 0 ? fmt::format(" and {} more", more) : ""));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

}  // namespace

StallWatch::StallWatch(int own_rank, Seconds report_after, Seconds fail_after, Report report)
    : own_rank_(own_rank),
      report_after_(report_after),
      fail_after_(fail_after),
      report_(std::move(report)) {
  if (!report_)
    report_ = [](const std::string& text) { std::fputs((text + "\n").c_str(), stderr); };
}

void StallWatch::note_round(bool ran_anything) {
  spoken_.reset();
  transfer_began_.reset();
  if (ran_anything) ran_ = Clock::now();
}

void StallWatch::check(const Announced& announced, const Negotiation& negotiation,
                       const Forum& forum) {
  const auto now = Clock::now();
  if (now - checked_ < kNapTime) return;
  checked_ = now;
  // A frozen rank holds up the round, so what the others have submitted since is not known.
  const bool frozen = spoken_ && now - *spoken_ > kAnswerTime;

  Stalls overdue;
  Stalls to_report;
  for (const auto& [name, queue] : announced) {
    const Operation& oldest = *queue.front();
    // It is the point of a join that the others go on, for as long as they need.
    const bool is_join = oldest.request.kind == Kind::kJoin;
    const Seconds waited = now - (is_join ? std::max(oldest.submitted, ran_) : oldest.submitted);
    if (waited < std::min(report_after_, fail_after_)) continue;
    auto [present, missing] = negotiation.attendance(name);
    if (frozen) missing = forum.silent();
    if (missing.empty()) continue;
    if (waited >= fail_after_) overdue[missing].push_back(oldest.request.label());
    if (frozen || present.front() == own_rank_)
      to_report[missing].push_back(oldest.request.label());
  }
  if (!overdue.empty()) {
    throw JobFailed(
        fmt::format("after {:g} s, {}. Make the same calls on every rank, or raise "
                    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.",
                    fail_after_.count(), describe(overdue)));
  }
  if (to_report.empty() || (reported_ && now - *reported_ < report_after_)) return;
  reported_ = now;
  report_(fmt::format("Rank {} has waited for over {:g} s: {}.", own_rank_, report_after_.count(),
                      describe(to_report)));
}

void StallWatch::check_transfer(const Announced& announced) {
  const auto now = Clock::now();
  if (!transfer_began_ || announced.empty() || now - *transfer_began_ < report_after_) return;
  transfer_began_ = now;
  report_(fmt::format("Rank {} has waited for over {:g} s in a transfer, with {} in flight.",
                      own_rank_, report_after_.count(),
                      announced.begin()->second.front()->request.label()));
}

}  // namespace ripstop::named
