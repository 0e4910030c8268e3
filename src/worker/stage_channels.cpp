#include "worker/stage_channels.h"

#include <algorithm>
#include <bit>

#include "checkpoint/safetensors.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

struct Packet {
  std::uint64_t size = 0;
  std::unique_ptr<std::byte[]> content;  // NOLINT(*-avoid-c-arrays): a vector would clear it.

  void allocate() { content = std::make_unique_for_overwrite<std::byte[]>(size); }  // NOLINT
  std::span<std::byte> head() { return std::as_writable_bytes(std::span(&size, 1)); }
  [[nodiscard]] std::span<std::byte> body() const { return {content.get(), size}; }
};

}  // namespace

template <class Use>
void StageChannels::use_transport(Use use) {
  if (!session_.transport) throw UsageError("the program has given its Worker no Transport");
  OrderedParty& party = party_.value();
  try {
    use(*session_.transport, party);
  } catch (const Error& error) {
    if (!party.next) session_.link().send(ExchangeFailed{route_.party, error.what(), party.blamed});
    while (!party.next) party.take(session_.link().receive());
  }
  throw_if_interrupted();
}

void StageChannels::open(Route route) {
  route_ = std::move(route);
  neighbours_.clear();
  std::vector<WorkerId> ranks;
  for (const Leg& leg : route_.legs) ranks.push_back(leg.worker);
  party_.emplace(session_,
                 Exchange{.party = route_.party, .ranks = ranks, .address = route_.address});
  party_->on_baton = [this](const Baton& baton) { accept(baton); };
  if (!route_.spans_hosts()) return;
  session_.report_waiting(true);
  use_transport([](Transport& transport, Party& party) { transport.connect(party); });
  session_.report_waiting(false);
}

void StageChannels::close() {
  session_.link().send(Exchanged{route_.party});
}

bool StageChannels::is_neighbour(std::uint32_t rank) const {
  return route_.legs.at(rank).host == own().host;
}

void StageChannels::throw_if_interrupted() {
  if (auto& next = party_.value().next) throw Interruption(session_.accept(std::move(*next)));
}

void StageChannels::attend() {
  party_.value().disbanded();
  throw_if_interrupted();
}

void StageChannels::accept(const Baton& baton) {
  if (baton.party != route_.party) return;  // From before the pass began again.
  const std::shared_ptr<const Buffer> buffer = session_.link().open(baton.buffer);
  Neighbour& sender = neighbours_[baton.buffer.owner];
  sender.inbox.push_back({read_safetensors(buffer->bytes.first(baton.size)), buffer});
  for (; sender.read < baton.taken; ++sender.read) sender.unread.pop_front();
}

std::shared_ptr<const Buffer> StageChannels::take_buffer(std::size_t size) {
  const auto idle = [](const auto& buffer) { return buffer.use_count() == 1; };
  const auto size_of = [](const auto& buffer) { return buffer->bytes.size(); };
  const auto large = std::ranges::lower_bound(buffers_, size, {}, size_of);
  if (const auto found = std::find_if(large, buffers_.end(), idle); found != buffers_.end()) {
    return *found;
  }
  // Shapes change from batch to batch, and pages cost nothing until they are written.
  std::erase_if(buffers_, idle);
  const auto buffer = session_.link().allocate(std::bit_ceil(size));
  buffers_.insert(std::ranges::upper_bound(buffers_, size_of(buffer), {}, size_of), buffer);
  return buffer;
}

void StageChannels::send(std::uint32_t rank, const Snapshot& message) {
  const SafetensorsWriter writer(message);
  const std::size_t size = writer.size_bytes();
  if (is_neighbour(rank)) {
    const WorkerId to = route_.legs[rank].worker;
    Neighbour& receiver = neighbours_[to];
    const Buffer& buffer = *receiver.unread.emplace_back(take_buffer(size));
    writer.write(buffer.bytes.first(size));
    session_.link().send(Baton{route_.party, to, buffer.id, size, receiver.taken});
    return;
  }
  const auto packet = std::make_shared<Packet>(Packet{size});
  packet->allocate();
  writer.write(packet->body());
  use_transport([&](Transport& transport, Party& party) {
    transport.send(party, {rank, packet->head()}, packet);
    transport.send(party, {rank, packet->body()}, packet);
  });
}

Received StageChannels::receive(std::uint32_t rank) {
  const auto since = TimeMeter::Clock::now();
  session_.report_waiting(true);
  Received received;
  if (is_neighbour(rank)) {
    Neighbour& sender = neighbours_[route_.legs[rank].worker];
    while (sender.inbox.empty()) {
      party_.value().take(session_.link().receive());
      throw_if_interrupted();
    }
    received = std::move(sender.inbox.front());
    sender.inbox.pop_front();
    ++sender.taken;
  } else {
    const auto packet = std::make_shared<Packet>();
    use_transport([&](Transport& transport, Party& party) {
      transport.receive(party, {rank, packet->head()}, packet);
      packet->allocate();
      transport.receive(party, {rank, packet->body()}, packet);
    });
    received = {read_safetensors(packet->body()), packet};
  }
  session_.report_waiting(false);
  session_.time.add_waiting(since);
  return received;
}

}  // namespace ripstop
