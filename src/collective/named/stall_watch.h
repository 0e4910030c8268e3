// Says which operations have waited for long, and for whom.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "collective/named/forum.h"
#include "collective/named/negotiation.h"
#include "collective/named/operation.h"

namespace ripstop::named {

/// This rank's operations that the others have been told of, by name and oldest first.
using Announced = std::map<std::string, std::deque<std::shared_ptr<Operation>>>;

class StallWatch {
 public:
  using Report = std::function<void(const std::string&)>;

  /// Without a `report`, it writes to standard error.
  StallWatch(int own_rank, Seconds report_after, Seconds fail_after, Report report);

  void note_spoken() { spoken_ = Clock::now(); }
  void note_transfer() { transfer_began_ = Clock::now(); }
  void note_round(bool ran_anything);

  /// Reports what is stalled, unless a lower rank does. Throws JobFailed once it is too late.
  void check(const Announced& announced, const Negotiation& negotiation, const Forum& forum);
  /// Reports a transfer that is stalled. The transfer has its own time limit.
  void check_transfer(const Announced& announced);

 private:
  int own_rank_;
  Seconds report_after_;
  Seconds fail_after_;
  Report report_;
  std::optional<Clock::time_point> spoken_;  ///< In the present round.
  std::optional<Clock::time_point> transfer_began_;
  Clock::time_point ran_;
  Clock::time_point checked_;
  std::optional<Clock::time_point> reported_;
};

}  // namespace ripstop::named
