#include "collective/group.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <string>
#include <tuple>

#include <fmt/format.h>

#include "kernels/copy.h"
#include "ripstop/errors.h"

namespace ripstop {

// A bank is a Header, the sizes of the pieces that its rank gives and expects, and then one slot
// of data for each rank. The ranks compare headers and sizes in the first round of a call.

struct Group::Header {
  std::size_t reduced_bytes;  ///< Of an all-reduce.
  std::size_t name_length;
  bool reduces;
  DType dtype;
  ReduceOp op;
  bool one_piece;  ///< All peers get the same piece, which then takes all the slots.
  std::array<char, 200> name_bytes;

  [[nodiscard]] std::string_view name() const { return {name_bytes.data(), name_length}; }

  [[nodiscard]] const std::size_t* sizes() const {
    return reinterpret_cast<const std::size_t*>(this + 1);
  }

  [[nodiscard]] bool agrees_with(const Header& other) const {
    return reduced_bytes == other.reduced_bytes && reduces == other.reduces &&
           dtype == other.dtype && op == other.op && name() == other.name();
  }

  [[nodiscard]] std::string describe() const {
    if (!reduces) return std::string(name());
    const std::size_t count = reduced_bytes / size_of(dtype);
    return fmt::format("{} ({} of {}{})", name(), name_of(op),
                       count > 0 ? fmt::format("{} ", count) : "", name_of(dtype));
  }
};

namespace {

/// Large enough to make meetings rare, and small enough to stay in the cache.
constexpr std::size_t kBankBytes = 512 << 10;
constexpr std::size_t kLeastSlotBytes = 16 << 10;
/// Up to this many bytes from all peers, a second meeting costs more than folding everything.
constexpr std::size_t kSmallBytes = 16 << 10;
/// A smaller all-reduce is too brief to time, and always goes through the caches.
constexpr std::size_t kLeastTimedBytes = 128 << 10;

std::size_t whole_pages(std::size_t bytes) {
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

/// At most `length` bytes from `offset` on.
template <class Byte>
std::span<Byte> part(std::span<Byte> bytes, std::size_t offset, std::size_t length) {
  if (offset >= bytes.size()) return {};
  return bytes.subspan(offset, std::min(length, bytes.size() - offset));
}

void copy_out(const std::byte* from, Group::Output to) {
  copy_shared({from, to.size()}, to.data());
}

}  // namespace

Group::Group(const Doorway& doorway, std::vector<GroupMember> members, std::size_t rank,
             Seconds timeout, std::function<void()> interrupt)
    : header_bytes_(whole_pages(sizeof(Header) + (2 * members.size() * sizeof(std::size_t)))),
      slot_bytes_(std::max(kLeastSlotBytes,
                           whole_pages(kBankBytes / std::max<std::size_t>(members.size(), 1)))),
      terms_(members.size()),
      mesh_(doorway, std::move(members), rank, timeout, [this, interrupt] {
        if (rounds_) rounds_->throw_if_failed();
        if (interrupt) interrupt();
      }) {
  rounds_.emplace(mesh_, header_bytes_ + (size() * slot_bytes_), timeout,
                  [interrupt = std::move(interrupt)] {
                    if (interrupt) interrupt();
                  });
  mesh_.start();
}

const Group::Header& Group::header(std::size_t rank) const {
  return *reinterpret_cast<const Header*>(rounds_->incoming(rank));
}

std::byte* Group::outgoing(std::size_t slot) const {
  return rounds_->outgoing() + header_bytes_ + (slot * slot_bytes_);
}

const std::byte* Group::incoming(std::size_t rank, std::size_t slot) const {
  return rounds_->incoming(rank) + header_bytes_ + (slot * slot_bytes_);
}

void Group::announce(const Call& call, Input data,
                     std::optional<std::pair<DType, ReduceOp>> reduction) {
  rounds_->throw_if_failed();
  auto& own = *reinterpret_cast<Header*>(rounds_->outgoing());
  own.reduced_bytes = data.size();
  own.name_length = call.name.copy(own.name_bytes.data(), own.name_bytes.size());
  own.reduces = reduction.has_value();
  std::tie(own.dtype, own.op) = reduction.value_or(std::pair<DType, ReduceOp>{});
  own.one_piece = false;
}

void Group::announce_pieces(std::span<const Input> inputs, std::span<const Output> outputs) {
  if (inputs.size() != size() || outputs.size() != size()) {
    throw UsageError(fmt::format("a group of {} needs as many pieces, but got {} and {}.", size(),
                                 inputs.size(), outputs.size()));
  }
  auto* sizes = reinterpret_cast<std::size_t*>(rounds_->outgoing() + sizeof(Header));
  for (const Input input : inputs) *sizes++ = input.size();
  for (const Output output : outputs) *sizes++ = output.size();
}

void Group::meet_and_compare(const Call& call) {
  rounds_->meet(call.name, call.timeout);
  for (std::size_t other = 1; other < size(); ++other) {
    if (header(other).agrees_with(header(0))) continue;
    throw MismatchError(fmt::format(
        "rank {} called {}, but rank {} called {}. Make the same calls on every rank.",
        mesh_.name(0), header(0).describe(), mesh_.name(other), header(other).describe()));
  }
}

/// Every rank checks every pair, so that all throw or none. Returns the rounds that it takes.
std::size_t Group::compare_pieces(const Call& call) const {
  std::size_t rounds = 1;
  for (std::size_t from = 0; from < size(); ++from) {
    const std::size_t step = slot_bytes_ * (header(from).one_piece ? size() : 1);
    for (std::size_t to = 0; to < size(); ++to) {
      const std::size_t given = header(from).sizes()[to];
      const std::size_t expected = header(to).sizes()[size() + from];
      if (given != expected) {
        throw MismatchError(
            fmt::format("in {}, rank {} gives {} bytes to rank {}, which expects {}.", call.name,
                        mesh_.name(from), given, mesh_.name(to), expected));
      }
      if (given > rounds * step) rounds = (given + step - 1) / step;
    }
  }
  return rounds;
}

void Group::fold(Reducer reducer, std::size_t slot, const std::byte* own, std::size_t count,
                 std::byte* out) {
  for (std::size_t from = 0; from < size(); ++from) terms_[from] = incoming(from, slot);
  terms_[rank()] = own;
  reducer(terms_, count, out);
}

void Group::all_reduce(const Call& call, Input input, Output output, DType dtype, ReduceOp op) {
  const Reducer reducer = reducer_for(dtype, op);
  const std::size_t element = size_of(dtype);
  announce(call, input, {{dtype, op}});
  if (size() == 1) {
    if (input.data() != output.data()) std::ranges::copy(input, output.begin());
    return;
  }
  if (input.size() * (size() - 1) <= kSmallBytes) {
    copy_shared(input, outgoing(0));
    meet_and_compare(call);
    fold(reducer, 0, input.data(), input.size() / element, output.data());
    return;
  }

  // The data goes in chunks of one slice per rank. A rank's bank has its terms of the others'
  // slices of one chunk and, in its own slot, its finished slice of the chunk before.
  const std::size_t step = std::min(slot_bytes_, ((input.size() / size()) + 64) / 64 * 64);
  const std::size_t chunks = (input.size() + (step * size()) - 1) / (step * size());
  const auto slice = [&](auto data, std::size_t chunk, std::size_t owner) {
    return part(data, ((chunk * size()) + owner) * step, step);
  };
  const bool timed = input.size() >= kLeastTimedBytes;
  for (std::size_t chunk = 0; chunk <= chunks; ++chunk) {
    const auto copy_in = timed && trial_.streams() ? copy_streaming : copy_shared;
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (peer != rank()) copy_in(slice(input, chunk, peer), outgoing(peer));
    }
    if (chunk == 0) {
      meet_and_compare(call);
    } else {
      rounds_->meet(call.name, call.timeout);
      for (std::size_t peer = 0; peer < size(); ++peer) {
        if (peer != rank()) copy_out(incoming(peer, peer), slice(output, chunk - 1, peer));
      }
    }
    if (chunk == chunks) break;
    const auto began = std::chrono::steady_clock::now();
    const Output own = slice(output, chunk, rank());
    fold(reducer, rank(), slice(input, chunk, rank()).data(), own.size() / element, own.data());
    copy_in(own, outgoing(rank()));
    if (timed) trial_.record(own.size(), std::chrono::steady_clock::now() - began);
  }
}

void Group::reduce_scatter(const Call& call, std::span<const Input> inputs, Output output,
                           DType dtype, ReduceOp op) {
  const Reducer reducer = reducer_for(dtype, op);
  announce(call, {}, {{dtype, op}});
  announce_pieces(inputs, std::vector(size(), output));
  for (std::size_t round = 0, rounds = 1; round < rounds; ++round) {
    const std::size_t offset = round * slot_bytes_;
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (peer != rank()) copy_shared(part(inputs[peer], offset, slot_bytes_), outgoing(peer));
    }
    if (round == 0) {
      meet_and_compare(call);
      rounds = compare_pieces(call);
    } else {
      rounds_->meet(call.name, call.timeout);
    }
    const Input own = part(inputs[rank()], offset, slot_bytes_);
    fold(reducer, rank(), own.data(), own.size() / size_of(dtype),
         part(output, offset, slot_bytes_).data());
  }
}

void Group::all_to_all(const Call& call, std::span<const Input> inputs,
                       std::span<const Output> outputs) {
  announce(call);
  announce_pieces(inputs, outputs);
  const Input next = inputs[(rank() + 1) % size()];
  bool one_piece = true;
  for (std::size_t peer = 0; peer < size(); ++peer) {
    one_piece &= peer == rank() ||
                 (inputs[peer].data() == next.data() && inputs[peer].size() == next.size());
  }

  const std::size_t bank_bytes = size() * slot_bytes_;
  for (std::size_t round = 0, rounds = 1; round < rounds; ++round) {
    reinterpret_cast<Header*>(rounds_->outgoing())->one_piece = one_piece;
    if (one_piece) copy_shared(part(next, round * bank_bytes, bank_bytes), outgoing(0));
    for (std::size_t peer = 0; peer < size() && !one_piece; ++peer) {
      if (peer != rank())
        copy_shared(part(inputs[peer], round * slot_bytes_, slot_bytes_), outgoing(peer));
    }
    if (round == 0) {
      meet_and_compare(call);
      rounds = compare_pieces(call);
    } else {
      rounds_->meet(call.name, call.timeout);
    }
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const bool shared = header(peer).one_piece;
      const std::size_t step = shared ? bank_bytes : slot_bytes_;
      copy_out(incoming(peer, shared ? 0 : rank()), part(outputs[peer], round * step, step));
    }
  }
  const Input own = inputs[rank()];
  if (!own.empty()) std::memmove(outputs[rank()].data(), own.data(), own.size());
}

}  // namespace ripstop
