#include "cluster/survey.h"

#include "net/wire.h"

namespace ripstop {
namespace {

constexpr Millis kPause{100};
constexpr Millis kProbeTime{2'000};

}  // namespace

Survey::Survey(EventLoop& loop, const Credentials& credentials, std::function<void()> changed)
    : loop_(loop), credentials_(credentials), changed_(std::move(changed)) {}

void Survey::include(const Address& address) {
  if (findings_.try_emplace(address).second) probe(address);
}

void Survey::tick() {
  for (auto& [address, target] : targets_) {
    if (target.probe && target.probe->silence() > kProbeTime) {
      record(address, {}, {Peer::Loss::Kind::kCut, "it does not answer"});
    } else if (!target.probe && target.due <= Clock::now()) {
      probe(address);
    }
  }
}

void Survey::probe(const Address& address) {
  Peer::Hooks hooks{.receive =
                        [this, address](const std::string& answer, const Attachments& /*none*/) {
                          record(address, wire::decode<Standing>(answer), {});
                        },
                    .lost = [this, address](const Peer::Loss& loss) { record(address, {}, loss); }};
  targets_[address]
      .probe.emplace(loop_, credentials_, address, std::move(hooks))
      .send(wire::encode(Opening(Probe{})));
}

void Survey::record(const Address& address, std::optional<Standing> standing, Peer::Loss loss) {
  Target& target = targets_.at(address);
  const Peer& peer = target.probe.value();
  findings_[address] = Finding{std::move(standing), std::move(loss), peer.label(), peer.local_ip()};
  target.probe.reset();
  target.due = Clock::now() + kPause;
  notice_ = loop_.soon(changed_);
}

}  // namespace ripstop
