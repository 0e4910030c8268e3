// An update as masked words, and the mean from a sum of them. Both go a run of numbers at a time.
//
// A word is a number's change from the model, times the node's weight, in fixed point and modulo
// 2^64. The first two words are 1 and that weight.
#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "federated/secure/primitives.h"
#include "federated/spool.h"

namespace ripstop::federated {

/// Of floating-point tensors; others have none. So a mean is off by at most 2^-25 = 3e-8.
inline constexpr int kFractionBits = 24;

/// What a node puts into a sum. The update must have passed `fault_in`.
struct Summand {
  Blob update;
  Blob model;
  std::uint64_t weight = 1;
  std::uint64_t nodes = 1;  ///< The most that the sum may have.
};

/// What cannot be encoded, as in "changes fc.weight by too much". No sum can overflow while each
/// change times its weight is below 2^39 / nodes.
std::optional<std::string> range_fault_in(const Summand& summand);

/// Throws Error, also for what cannot be encoded and when it is stopped.
Blob mask(const Summand& summand, const Masks& masks, const Spool& spool,
          const std::stop_token& stop = {});

/// The weighted mean of the updates, if `masks` undo those that are left in the sum. A number that
/// none has changed keeps its bits. Throws Error.
Blob unmask(const std::vector<Blob>& uploads, const Masks& masks, const Blob& model,
            const Spool& spool, const std::stop_token& stop = {});

/// No upload for this model is larger.
inline std::uint64_t most_upload_bytes(const File& model) {
  return (model.size + 2) * sizeof(std::uint64_t);
}

}  // namespace ripstop::federated
