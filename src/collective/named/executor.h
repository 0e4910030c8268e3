// Moves the tensors of the operations that have become ready.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "collective/named/negotiation.h"
#include "collective/named/operation.h"
#include "collective/named/team.h"

namespace ripstop::named {

struct Task {
  Verdict verdict;
  Operation* own = nullptr;  ///< Null if this rank has joined.
  Clock::time_point started;
  std::size_t fused = 0;  ///< How many tensors shared its transfer, if more than one.
};

class Executor {
 public:
  /// All ranks must give the same `fusion_bytes`.
  Executor(Team& team, std::size_t fusion_bytes);

  /// All ranks run the same tasks. Calls `finish` for each, as soon as it is done.
  void run(std::span<Task> tasks, const std::function<void(Task&)>& finish);

 private:
  /// One tensor of an all-reduce.
  struct Term {
    Task* task;
    std::size_t index;

    [[nodiscard]] const Request& request() const { return task->verdict.request(); }
    [[nodiscard]] const Layout& layout() const { return request().tensors[index]; }
  };

  [[nodiscard]] bool is_small(const Term& term) const;
  void fuse(std::span<const Term> terms);
  void move(const Term& term);
  void all_reduce(std::span<const Term> terms);
  void finish_reduction(const Request& request, DType dtype, Input from, std::byte* to) const;
  void all_gather(const Term& term);
  void broadcast(const Term& term);
  void all_to_all(const Term& term);
  void reduce_scatter(const Term& term);
  Output scratch(std::size_t bytes);
  static Input input_of(const Term& term);
  Output result_for(const Term& term, std::size_t rows);

  Team& team_;
  std::size_t fusion_bytes_;
  std::vector<std::byte> scratch_;
};

}  // namespace ripstop::named
