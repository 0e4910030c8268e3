#include "cluster/election.h"

#include <algorithm>
#include <tuple>

namespace ripstop {
namespace {

auto merit(const Standing& host) {
  return std::tuple(host.term, host.changes, host.roll.chair == host.id, host.id);
}

const Finding* finding_of(const Card& card, const Findings& findings) {
  const auto found = findings.find(card.address);
  return found != findings.end() && found->second ? &*found->second : nullptr;
}

bool answers(const Card& card, const Findings& findings) {
  const Finding* finding = finding_of(card, findings);
  return finding != nullptr && finding->standing && finding->standing->id == card.id;
}

bool is_dead(const Card& card, const Findings& findings) {
  const Finding* finding = finding_of(card, findings);
  if (finding == nullptr) return false;
  return finding->standing ? finding->standing->id != card.id
                           : finding->loss.kind == Peer::Loss::Kind::kDead;
}

}  // namespace

Choice choose(const Standing& own, const Charter& charter, const Findings& findings, bool benched) {
  Choice choice{.overruled = own.overruled};
  const Card* self = charter.roll.find(own.id);
  for (const Card& card : charter.all_hosts()) {
    // Its loopback is not ours.
    if (card.address.is_loopback() && (self == nullptr || !self->address.is_loopback())) continue;
    if (card.id != own.id && is_dead(card, findings)) choice.dead.insert(card.id);
  }
  const Standing* best = &own;
  std::optional<Card> best_card;
  for (const auto& [address, finding] : findings) {
    if (!finding || !finding->standing) continue;
    const Standing& other = *finding->standing;
    if (other.id == own.id || other.launch == 0) continue;
    if (!own.job.empty() && other.job != own.job) continue;
    choice.job_is_alive = true;
    for (const Card& card : other.roll.hosts) {
      const bool matters =
          benched || card.id == other.roll.chair || other.role == Standing::Role::kSeeking;
      if (matters && card.id != own.id && card.id != other.id) choice.leads.push_back(card.address);
    }
    const Card card{other.id, finding->label, address};
    if (other.role == Standing::Role::kLeading) {
      choice.led = true;
      const auto in_reach = [&](const Card& host) {
        return host.id == own.id || host.id == other.id || answers(host, findings);
      };
      if (!benched || std::ranges::all_of(other.roll.hosts, in_reach)) choice.follow = card;
    } else if (other.role == Standing::Role::kSeeking && other.launch == own.launch) {
      choice.overruled |= other.overruled;
      if (merit(other) < merit(*best)) continue;
      best = &other;
      best_card = card;
    }
  }
  if (choice.led || own.launch == 0) return choice;
  choice.follow = best_card;
  choice.stand = !best_card;
  return choice;
}

}  // namespace ripstop
