// Whether the members at a barrier all ask for the same. If not, the job fails with the difference.
#include <fmt/format.h>

#include "coordinator/coordinator.h"

namespace ripstop {
namespace {

std::string describe(const Request& request) {
  const std::uint64_t step = request.cursor.step;
  switch (request.purpose) {
    case Purpose::kBoundary:
      return fmt::format("goes on to step {}", step);
    case Purpose::kEvaluate:
      return fmt::format("evaluates {} samples", request.samples);
    case Purpose::kEnd:
      return fmt::format("leaves the loop before step {}", step);
    case Purpose::kConfer:
      return fmt::format("updates the weights before step {}", step);
    default:
      return fmt::format("runs the inner loop of step {}", step);
  }
}

}  // namespace

bool Coordinator::all_agree(const std::vector<WorkerId>& members) {
  std::map<std::optional<std::uint32_t>, WorkerId> firsts;  // By stage.
  for (const WorkerId worker : members) {
    const WorkerId first = firsts.emplace(roster_.at(worker).stage, worker).first->second;
    if (!agree(first, worker) || (first == worker && !agree(members.front(), worker))) return false;
  }
  return true;
}

bool Coordinator::agree(WorkerId first, WorkerId worker) {
  const Seat& ours = roster_.at(first);
  const Seat& theirs = roster_.at(worker);
  if (ours.request == theirs.request) return true;
  const auto request_of = [&](const Seat& seat) {
    return ours.stage == theirs.stage ? seat.request.value() : seat.request.value().across_stages();
  };
  const Request request = request_of(ours);
  const Request other = request_of(theirs);
  if (other == request) return true;
  const bool same_pass = other.cursor == request.cursor && other.purpose == request.purpose;
  if (same_pass && other.on_device != request.on_device) {
    fail(fmt::format(
        "only one of workers {} and {} keeps its own sums.\nGive begin_gradient DeviceSums when "
        "Step::on_devices says so, and only then.",
        first, worker));
    return false;
  }
  if (same_pass && other.layout != request.layout) {
    fail(
        fmt::format("workers {} and {} do not train the same parameters.\nFreeze, unfreeze and add "
                    "parameters on every worker at the same step, outside the inner loop.",
                    first, worker));
    return false;
  }
  if (same_pass && other.fused != request.fused) {
    fail(fmt::format(
        "only one of workers {} and {} can take the fused update, so their bits would differ.\n"
        "Give the optimizers the same hooks and options on every worker, or use fused=False.",
        first, worker));
    return false;
  }
  if (same_pass && other.draw != request.draw) {
    fail(fmt::format(
        "workers {} and {} have drawn different samples for epoch {}.\nA sampler must depend "
        "only on carried state and on seeded generators, such as torch's.",
        first, worker, request.cursor.epoch));
    return false;
  }
  const bool alike = describe(other) == describe(request);
  fail(fmt::format(
      "the workers have parted ways: worker {} {} while worker {} {}.\nEvery worker must make "
      "the same calls. Use job.stop() to end the loop from one worker.",
      first, describe(request), worker,
      alike ? "does so with other options or results" : describe(other)));
  return false;
}

}  // namespace ripstop
