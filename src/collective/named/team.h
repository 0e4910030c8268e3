// Collectives among ranks on any number of hosts: a Group within each host, and a Wire between
// them.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "collective/group.h"
#include "collective/named/entrance.h"

namespace ripstop::named {

using Input = Group::Input;
using Output = Group::Output;

/// Moves bytes between hosts. The program supplies it; in Python it is Gloo.
/// It may touch the memory that it is given only during these calls, so that a transfer with a
/// frozen peer can be abandoned. Both throw JobFailed if they notice that a peer is lost.
class Wire {
 public:
  virtual ~Wire() = default;

  /// Starts to send `inputs[r]` to rank r of the process set, and to receive `outputs[r]` from it.
  /// Empty pieces are left out.
  virtual void begin(std::span<const Input> inputs, std::span<const Output> outputs) = 0;
  /// Waits for at most `patience`. Returns a rank that it is still waiting for, or none once all of
  /// that is done.
  virtual std::optional<std::size_t> finish(Seconds patience) = 0;
};

/// The operations are those of Group. The caller makes sure that all ranks make the same calls.
class Team {
 public:
  struct Timeouts {
    Seconds forming;
    Seconds transfer;
    Seconds draining;  ///< For the last bytes from a rank that has left.
  };

  /// `wire` may be null on one host. `check` runs now and then in long waits, and may throw.
  /// After it, `has_left` tells whether a rank of another host has hung up.
  Team(const Entrance& entrance, const Members& members, std::unique_ptr<Wire> wire,
       Timeouts timeouts, std::function<void()> check, std::function<bool(std::size_t)> has_left);

  [[nodiscard]] std::size_t rank() const { return members_.own; }
  [[nodiscard]] std::size_t size() const { return members_.size(); }
  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] bool spans_hosts() const { return firsts_.size() > 1; }

  /// Across hosts, each folds into its first rank. Those fold one slice each, and hand it back.
  void all_reduce(Input input, Output output, DType dtype, ReduceOp op);
  void reduce_scatter(std::span<const Input> inputs, Output output, DType dtype, ReduceOp op);
  void all_to_all(std::span<const Input> inputs, std::span<const Output> outputs);

  /// Ends the waits of this host's other ranks for this one.
  void leave() { group_.mesh().close(); }

 private:
  void reduce_among_firsts(Output data, DType dtype, ReduceOp op);
  void cross(std::vector<Input> inputs, std::vector<Output> outputs);

  Members members_;
  std::vector<std::size_t> first_of_;  ///< For each rank, the first of its host.
  std::vector<std::size_t> firsts_;    ///< The first rank of each host.
  std::unique_ptr<Wire> wire_;
  Group::Call call_;
  Seconds draining_;
  std::function<void()> check_;
  std::function<bool(std::size_t)> has_left_;
  Group group_;
};

/// Share `index` of `count`, in whole rows of `row_bytes`. The first shares take what is left over.
template <class Byte>
std::span<Byte> share_of(std::span<Byte> all, std::size_t row_bytes, std::size_t index,
                         std::size_t count) {
  const std::size_t rows = row_bytes > 0 ? all.size() / row_bytes : 0;
  const auto start = [&](std::size_t i) {
    return ((rows / count * i) + std::min(i, rows % count)) * row_bytes;
  };
  return all.subspan(start(index), start(index + 1) - start(index));
}

/// All `count` of them.
template <class Byte>
std::vector<std::span<Byte>> shares_of(std::span<Byte> all, std::size_t row_bytes,
                                       std::size_t count) {
  std::vector<std::span<Byte>> shares;
  for (std::size_t i = 0; i < count; ++i) shares.push_back(share_of(all, row_bytes, i, count));
  return shares;
}

}  // namespace ripstop::named
