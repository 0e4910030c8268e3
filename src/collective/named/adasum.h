// Adaptive summation (Maleki et al., "Scaling Distributed Training with Adaptive Summation").
#pragma once

#include "collective/named/team.h"
#include "ripstop/tensor.h"

namespace ripstop::named {

/// Combines the ranks' `data` in place, pair by pair along a binary tree over the ranks:
///
///     (1 - a·b / 2|a|²) a  +  (1 - a·b / 2|b|²) b
///
/// That is the sum of orthogonal vectors and the mean of equal ones. A rank without a partner moves
/// up as it is, so any number will do. Each rank combines one slice of all vectors, which costs the
/// traffic of an all-reduce and one tiny all-reduce per level.
void adasum(Team& team, DType dtype, Output data);

}  // namespace ripstop::named
