#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "coordinator/effects.h"
#include "coordinator/messages.h"

namespace ripstop {

/// One pass over the engines, from plan to commit: who owes which subtrees, and which are in.
///
/// A published piece outlives its worker, so only unfinished subtrees are ever planned again.
/// `members` is always the roster at that moment, and never empty.
class Round {
 public:
  Round(Request request, std::span<const WorkerId> members, Effects& effects);

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] bool owes(WorkerId worker) const;

  void receive(WorkerId worker, const Computed& computed);
  void receive(WorkerId worker, const Reduced& reduced);

  /// Gives what `worker` still owed to the others.
  void lose(WorkerId worker, std::span<const WorkerId> members);

  /// Returns the commit once every member can obtain the whole result.
  std::optional<Commit> advance(std::span<const WorkerId> members);

 private:
  struct Slice {
    WorkerId worker;
    std::optional<BufferId> sum;
  };

  void plan(EngineRange range, std::span<const WorkerId> members);
  void assign_slice(std::uint32_t slice, WorkerId worker);
  [[nodiscard]] std::uint32_t engines_owed(WorkerId worker) const;
  [[nodiscard]] std::vector<Piece> pieces() const;

  Request request_;
  Effects& effects_;
  std::map<WorkerId, std::vector<EngineRange>> owed_;
  std::map<std::uint32_t, Computed> computed_;  // By first engine.
  std::uint32_t missing_engines_;
  std::vector<Slice> slices_;
};

}  // namespace ripstop
