#include "collective/named/entrance.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "ripstop/errors.h"

namespace ripstop::named {

Entrance::Entrance(int rank, std::string host, const std::optional<std::string>& ip, Tuning tuning)
    : card{rank, std::move(host), group.address(), forum.address(), {}, random_id(), tuning} {
  if (!ip) return;
  listener = listen_on({*ip, 0});
  card.address = local_address(listener);
}

Members::Members(const Entrance& entrance, std::vector<Card> all) : cards(std::move(all)) {
  const auto found = std::ranges::find(cards, entrance.card.token, &Card::token);
  if (found == cards.end()) throw UsageError("this rank is no member of the process set.");
  own = static_cast<std::size_t>(found - cards.begin());
  for (std::size_t rank = 0; rank < size(); ++rank) {
    names.push_back(cards[rank].rank);
    if (rank == own) own_near = near.size();
    if (is_near(rank)) near.push_back(rank);
  }
}

std::vector<GroupMember> Members::near_at(std::string Card::* address) const {
  std::vector<GroupMember> result;
  for (const std::size_t rank : near) result.push_back({cards[rank].*address, names[rank]});
  return result;
}

}  // namespace ripstop::named
