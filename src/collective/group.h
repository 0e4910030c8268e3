// Collectives among the processes of one host, through shared memory.
//
// All ranks make the same calls in the same order, from one thread at a time. If the calls differ,
// every rank gets MismatchError before any output is written, and the group can go on. If a rank
// dies, leaves or is late, every rank gets JobFailed, then and in all later calls. Both name it.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "collective/mesh.h"
#include "collective/rounds.h"
#include "collective/store_trial.h"
#include "kernels/reduce.h"

namespace ripstop {

class Group {
 public:
  using Input = std::span<const std::byte>;
  using Output = std::span<std::byte>;

  struct Call {
    std::string_view name;  ///< For errors. Its first 200 bytes must be the same on all ranks.
    Seconds timeout;        ///< For each wait for the other ranks.
  };

  /// Each rank opens a Doorway, learns the others' addresses somehow, and comes here.
  /// `interrupt` runs now and then in long waits. If it throws in a collective, the group fails.
  Group(const Doorway& doorway, std::vector<GroupMember> members, std::size_t rank, Seconds timeout,
        std::function<void()> interrupt = {});

  [[nodiscard]] std::size_t rank() const { return mesh_.rank(); }
  [[nodiscard]] std::size_t size() const { return mesh_.size(); }

  /// Folds `data` over the ranks in their order, in place. All get the same bits.
  /// Cost: each rank reads and writes under twice its size in shared memory, unless it is small.
  void all_reduce(const Call& call, Output data, DType dtype, ReduceOp op) {
    all_reduce(call, data, data, dtype, op);
  }
  /// The same into an `output` of equal size, which is either `input` or apart from it.
  void all_reduce(const Call& call, Input input, Output output, DType dtype, ReduceOp op);

  /// Folds every rank's `inputs[r]` into the `output` of rank r, which may be its own input.
  /// With all inputs empty but one, this is a reduce.
  void reduce_scatter(const Call& call, std::span<const Input> inputs, Output output, DType dtype,
                      ReduceOp op);

  /// Copies `inputs[r]` to `outputs[rank()]` of rank r. Pieces may be empty or differ in size, so
  /// this is also barrier, gather and scatter. If a rank gives all others the same piece, it is
  /// written only once, so this is also broadcast and all-gather.
  void all_to_all(const Call& call, std::span<const Input> inputs, std::span<const Output> outputs);

  /// For messages from one rank to another, and to leave the group.
  Mesh& mesh() { return mesh_; }

  /// Makes the group fail on all ranks. Any thread may call this.
  void abort(std::string_view reason) { rounds_->fail(reason); }

 private:
  struct Header;

  void announce(const Call& call, Input data = {},
                std::optional<std::pair<DType, ReduceOp>> reduction = {});
  void announce_pieces(std::span<const Input> inputs, std::span<const Output> outputs);
  void meet_and_compare(const Call& call);
  [[nodiscard]] std::size_t compare_pieces(const Call& call) const;
  [[nodiscard]] const Header& header(std::size_t rank) const;
  [[nodiscard]] std::byte* outgoing(std::size_t slot) const;
  [[nodiscard]] const std::byte* incoming(std::size_t rank, std::size_t slot) const;
  void fold(Reducer reducer, std::size_t slot, const std::byte* own, std::size_t count,
            std::byte* out);

  std::size_t header_bytes_;
  std::size_t slot_bytes_;
  std::vector<const std::byte*> terms_;
  StoreTrial trial_;
  std::optional<Rounds> rounds_;  ///< Comes first only because the mesh looks at it as it forms.
  Mesh mesh_;
};

}  // namespace ripstop
