#include "collective/host_exchange.h"

#include <algorithm>
#include <deque>

namespace ripstop {
namespace {

/// All that a transport may touch after it has given up.
struct Memory {
  std::vector<std::shared_ptr<const Buffer>> buffers;
  std::deque<std::vector<std::byte>> packets;
};

class HostExchange {
 public:
  HostExchange(const GradientLayout& layout, Transport& transport, Party& party)
      : layout_(layout), transport_(transport), party_(party), holdings_(party.holdings()) {}

  std::vector<SharedSum> run(std::span<const SharedSum> own, const SumBuffers& buffers) {
    for (const Holding& holding : holdings_) {
      const auto buffer = is_own(holding) ? merge(own, holding, buffers) : buffers.replica();
      held_.push_back({{holding.begin, holding.end}, buffer});
      sums_.push_back({holding.begin, buffer->bytes});
      memory_->buffers.push_back(buffer);
    }
    spread([this](const PartialSum&) { return std::vector<Extent>{{0, layout_.header_bytes()}}; });
    for (const PartialSum& sum : sums_) layout_.check_header(sum);
    spread([this](const PartialSum& sum) { return layout_.row_numbers(sum); });
    spread([this](const PartialSum& sum) { return layout_.irregular(sums_, sum); });

    const bool swaps = party_.size() == 2 && holdings_.size() <= 2;
    std::vector<std::vector<Extent>> parts;
    for (std::uint32_t rank = 0; rank < party_.size(); ++rank) {
      parts.push_back(swaps ? layout_.part(sums_, 0, 1) : layout_.part(sums_, rank, party_.size()));
    }
    const std::vector<Extent>& own_part = parts[party_.rank()];
    for (std::size_t i = 0; i < holdings_.size(); ++i) {
      const Buffer& buffer = *held_[i].buffer;
      if (is_own(holdings_[i])) {
        for_each_peer([&](std::uint32_t peer) { add(outgoing_, peer, buffer, parts[peer]); });
      } else {
        add(incoming_, holdings_[i].rank, buffer, own_part);
      }
    }
    transfer();
    if (swaps) return held_;

    const auto total = memory_->buffers.emplace_back(buffers.whole());
    layout_.reduce_part(sums_, own_part, total->bytes);
    for_each_peer([&](std::uint32_t peer) {
      add(outgoing_, peer, *total, own_part);
      add(incoming_, peer, *total, parts[peer]);
    });
    transfer();
    return {{{0, holdings_.back().end}, total}};
  }

 private:
  [[nodiscard]] bool is_own(const Holding& holding) const { return holding.rank == party_.rank(); }

  void for_each_peer(const std::function<void(std::uint32_t)>& action) const {
    for (std::uint32_t rank = 0; rank < party_.size(); ++rank) {
      if (rank != party_.rank()) action(rank);
    }
  }

  [[nodiscard]] std::shared_ptr<const Buffer> merge(std::span<const SharedSum> own,
                                                    const Holding& holding,
                                                    const SumBuffers& buffers) const {
    std::vector<PartialSum> within;
    for (const SharedSum& sum : own) {
      if (sum.engines == EngineRange{holding.begin, holding.end}) return sum.buffer;
      if (sum.engines.begin < holding.begin || sum.engines.end > holding.end) continue;
      within.push_back({sum.engines.begin, sum.buffer->bytes});
    }
    auto merged = buffers.whole();
    layout_.fold(within, {}, merged->bytes);
    return merged;
  }

  static void add(std::vector<Parcel>& parcels, std::uint32_t rank, const Buffer& buffer,
                  std::span<const Extent> extents) {
    for (const Extent& extent : extents) {
      parcels.push_back({rank, buffer.bytes.subspan(extent.offset, extent.size)});
    }
  }

  /// Copies some extents of each sum, which may be many and small, to all other hosts.
  void spread(const std::function<std::vector<Extent>(const PartialSum&)>& extents_of) {
    std::vector<std::vector<Extent>> extents;
    const std::size_t first_packet = memory_->packets.size();
    for (std::size_t i = 0; i < holdings_.size(); ++i) {
      std::vector<std::byte>& packet = memory_->packets.emplace_back();
      for (const Extent& extent : extents.emplace_back(extents_of(sums_[i]))) {
        const auto bytes = sums_[i].bytes.subspan(extent.offset, extent.size);
        packet.insert(packet.end(), bytes.begin(), bytes.end());
      }
      if (packet.empty()) continue;
      if (is_own(holdings_[i])) {
        for_each_peer([&](std::uint32_t peer) { outgoing_.push_back({peer, packet}); });
      } else {
        incoming_.push_back({holdings_[i].rank, packet});
      }
    }
    transfer();
    for (std::size_t i = 0; i < holdings_.size(); ++i) {
      if (is_own(holdings_[i])) continue;
      const std::byte* next = memory_->packets[first_packet + i].data();
      for (const Extent& extent : extents[i]) {
        std::copy_n(next, extent.size, held_[i].buffer->bytes.data() + extent.offset);
        next += extent.size;
      }
    }
  }

  void transfer() {
    if (outgoing_.empty() && incoming_.empty()) return;
    transport_.all_to_all(party_, outgoing_, incoming_, memory_);
    outgoing_.clear();
    incoming_.clear();
  }

  const GradientLayout& layout_;
  Transport& transport_;
  Party& party_;
  std::span<const Holding> holdings_;
  std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
  std::vector<SharedSum> held_;  // One for each holding, as are `sums_`.
  std::vector<PartialSum> sums_;
  std::vector<Parcel> outgoing_;
  std::vector<Parcel> incoming_;
};

}  // namespace

std::vector<SharedSum> exchange_sums(const GradientLayout& layout, std::span<const SharedSum> own,
                                     const SumBuffers& buffers, Transport& transport,
                                     Party& party) {
  return HostExchange(layout, transport, party).run(own, buffers);
}

}  // namespace ripstop
