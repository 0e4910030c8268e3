// Reduces a round's updates a run of numbers at a time, in float64 and in the order of the nodes'
// names. So the bits do not depend on the order of arrival, and the memory on neither the model nor
// the number of nodes.
#pragma once

#include <stop_token>

#include "federated/method.h"
#include "federated/spool.h"

namespace ripstop::federated {

/// The parts that change. The updates must have passed `fault_in`. Every tensor keeps its type, and
/// one on which all nodes agree its bits. Throws Error, also when it is stopped.
Files aggregate(const Aggregation& aggregation, const Spool& spool,
                const std::stop_token& stop = {});

}  // namespace ripstop::federated
