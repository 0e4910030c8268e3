// One rank's part in a named operation.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "collective/named/negotiation.h"
#include "collective/named/request.h"

namespace ripstop::named {

/// The caller's memory for one tensor. It must stay until the operation is done.
struct Operand {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;  ///< For an all-reduce or a broadcast. It may be the input.
};

/// An output whose size depends on the other ranks.
struct Result {
  Layout layout;
  std::unique_ptr<std::byte[]> memory;
};

/// Until it is done, all but `done` belongs to the process set.
struct Operation {
  Request request;
  std::vector<Operand> operands;
  Clock::time_point submitted;
  std::atomic<bool> done = false;

  std::exception_ptr error;
  std::vector<Result> results;         ///< Of an all-gather, all-to-all or reduce-scatter.
  std::vector<std::int64_t> received;  ///< Of an all-to-all: the rows from each rank.
  int last_rank = 0;                   ///< The one that came last, in the whole job's numbers.
};

}  // namespace ripstop::named
