#include "cluster/charter.h"

#include <algorithm>

namespace ripstop {

const Card* Roll::find(HostId host) const {
  const auto card = std::ranges::find(hosts, host, &Card::id);
  return card != hosts.end() ? &*card : nullptr;
}

void Roll::remove(HostId host) {
  std::erase_if(hosts, [host](const Card& card) { return card.id == host; });
}

bool Roll::has_quorum(const std::set<HostId>& present, const std::set<HostId>& dead) const {
  std::size_t here = 0;
  std::size_t elsewhere = 0;
  for (const Card& card : hosts) {
    if (present.contains(card.id)) {
      ++here;
    } else if (!dead.contains(card.id)) {
      ++elsewhere;
    }
  }
  const bool with_chair = present.contains(chair) && find(chair) != nullptr;
  return elsewhere == 0 || here > elsewhere || (here == elsewhere && with_chair);
}

std::vector<Card> Charter::all_hosts() const {
  std::vector<Card> cards = roll.hosts;
  if (earlier) cards.insert(cards.end(), earlier->hosts.begin(), earlier->hosts.end());
  return cards;
}

bool Charter::has_quorum(const std::set<HostId>& present, const std::set<HostId>& dead) const {
  return roll.has_quorum(present, dead) && (!earlier || earlier->has_quorum(present, dead));
}

}  // namespace ripstop
