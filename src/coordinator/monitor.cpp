// The monitor process: it runs the script like a worker that never catches up, and reads the event
// log where workers train. It is no member, so nothing here waits for it.
#include <algorithm>

#include <fmt/format.h>

#include "coordinator/coordinator.h"

namespace ripstop {
namespace {

constexpr std::uint32_t kMostLossesInOneStep = 3;

}  // namespace

void Coordinator::start_monitor() {
  if (stopping_ || !roster_.in(Phase::kMonitor).empty()) return;
  const auto host = std::ranges::min_element(roster_.hosts(), {}, [](const auto& item) {
    return std::pair(item.second.leaving, item.second.seniority);
  });
  roster_.spawn(host->first, Phase::kMonitor);
}

void Coordinator::hear_monitor(WorkerId monitor, const ToCoordinator& message) {
  if (const auto* entry = std::get_if<Enter>(&message)) {
    roster_.at(monitor).call = entry->call;
    monitor_waits_ = true;
  } else if (const auto* failed = std::get_if<Failed>(&message)) {
    const Fault& fault = failed->fault;
    fail(fmt::format("a monitor has failed:\n{}",
                     fault.details.empty() ? fault.summary : fault.details));
  }
}

void Coordinator::release_monitor() {
  for (const WorkerId monitor : roster_.in(Phase::kMonitor)) {
    if (!monitor_waits_ || roster_.at(monitor).call >= ledger_.current()) continue;
    monitor_waits_ = false;
    skip(monitor);
  }
}

void Coordinator::lose_monitor(WorkerId monitor, const std::string& message) {
  remove({monitor});
  monitor_waits_ = false;
  if (++monitor_losses_ > kMostLossesInOneStep) {
    fail(fmt::format("the monitors' process keeps ending. Last, it {}.\nLook in {} for the cause.",
                     message, (settings_.directory / "logs").string()));
  }
}

}  // namespace ripstop
