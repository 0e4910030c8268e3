#include "launch/venue.h"

#include <fmt/format.h>

#include "agent/process.h"

namespace ripstop::launch {

Venue::Venue(const std::string& endpoint, const std::string& token)
    : credentials_(machine_name(), token),
      rendezvous_([this](LinkId link, const ToClient& message) { server_.send(link, message); }),
      server_(loop_, credentials_, listening_address(endpoint),
              {.receive = [this](LinkId link,
                                 const ToServer& message) { rendezvous_.receive(link, message); },
               .lost = [this](LinkId link) { lose(link); }}),
      port_(server_.address().port),
      ticks_(loop_.every(kTick, [this] { rendezvous_.tick(kTick); })),
      thread_(loop_) {
  raise_descriptor_limit();
}

void Venue::lose(LinkId link) {
  const std::optional<WorkerId> rank = rendezvous_.id_at(link);
  if (!rank) return;
  rendezvous_.remove(*rank);
  rendezvous_.close(fmt::format("rank {} has exited, so the ranks cannot meet.", *rank));
}

}  // namespace ripstop::launch
