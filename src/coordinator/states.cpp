// What the coordinator asks of the members' state at a barrier: digests to compare, and copies.
#include <algorithm>

#include <fmt/format.h>

#include "coordinator/coordinator.h"

namespace ripstop {
namespace {

std::optional<std::string> first_difference(const std::vector<Digest>& ours,
                                            const std::vector<Digest>& theirs) {
  const auto [our, their] = std::ranges::mismatch(ours, theirs, &Digest::agrees_with);
  if (our == ours.end() && their == theirs.end()) return std::nullopt;
  return our != ours.end() ? our->name : their->name;
}

/// Among the names that both have.
std::optional<std::string> common_difference(const std::vector<Digest>& ours,
                                             const std::vector<Digest>& theirs) {
  std::map<std::string_view, const Digest*> by_name;
  for (const Digest& digest : ours) by_name[digest.name] = &digest;
  for (const Digest& digest : theirs) {
    const auto our = by_name.find(digest.name);
    if (our != by_name.end() && !our->second->agrees_with(digest)) return digest.name;
  }
  return std::nullopt;
}

}  // namespace

bool Coordinator::audit(const Cursor& cursor) {
  const std::vector<WorkerId> members = roster_.members();
  if (barrier_.audited || members.size() == 1 || !ledger_.exact()) return true;
  if (barrier_.digests.empty()) {
    for (const WorkerId worker : members) barrier_.digests[worker];
    effects_.emplace_back(Send{members, Audit{}});
    return false;
  }
  std::map<std::optional<std::uint32_t>, WorkerId> firsts;  // By stage.
  for (const auto& [worker, digests] : barrier_.digests) {
    WorkerId first = firsts.emplace(roster_.at(worker).stage, worker).first->second;
    auto name = first_difference(barrier_.digests.at(first).value(), digests.value());
    for (auto other = firsts.begin(); !name && other != firsts.end(); ++other) {
      first = other->second;
      if (is_split()) name = common_difference(barrier_.digests.at(first).value(), *digests);
    }
    if (!name) continue;
    fail(fmt::format(
        "the state of workers {} and {} has drifted apart before step {}: {} differs.\nCode "
        "outside the inner loop must do the same on every worker, and the inner loop must change "
        "only gradients and buffers.",
        first, worker, cursor.step, *name));
    return false;
  }
  return barrier_.audited = true;
}

std::optional<BufferId> Coordinator::capture(std::uint32_t stage) {
  Donation& part = barrier_.parts[stage];
  if (part.state || part.donor) return part.state;
  const std::vector<WorkerId> members = roster_.members();
  const auto holds = [&](WorkerId worker) { return roster_.at(worker).stage == stage; };
  part.donor = is_split() ? *std::ranges::find_if(members, holds) : roster_.leader().value();
  send(*part.donor, Capture{});
  return std::nullopt;
}

std::vector<BufferId> Coordinator::capture_all() {
  std::vector<BufferId> parts;
  for (std::uint32_t stage = 0; stage < stages(); ++stage) {
    if (const std::optional<BufferId> part = capture(stage)) parts.push_back(*part);
  }
  if (parts.size() < stages()) parts.clear();
  return parts;
}

std::vector<BufferId> Coordinator::capture_everywhere() {
  std::vector<BufferId> parts = capture_all();
  if (is_split()) return parts;
  std::set<HostId> served;
  if (const auto donor = barrier_.parts[0].donor) served.insert(roster_.at(*donor).host);
  for (const auto& [worker, copy] : barrier_.copies) served.insert(roster_.at(worker).host);
  for (const WorkerId worker : roster_.members()) {
    if (!served.insert(roster_.at(worker).host).second) continue;
    barrier_.copies[worker];
    send(worker, Capture{.for_own_host = true});
    parts.clear();
  }
  return parts;
}

void Coordinator::save(const Manifest& manifest, std::vector<BufferId> content) {
  Save checkpoint{manifest, std::move(content)};
  for (const auto& [worker, copy] : barrier_.copies) checkpoint.copies.push_back(copy.value());
  effects_.emplace_back(std::move(checkpoint));
  ++saves_running_;
  since_checkpoint_ = {};
}

}  // namespace ripstop
