// What `ripstop doctor` reports of the core and of this machine.
#pragma once

#include <vector>

#include "ripstop/state.h"

namespace ripstop {

std::vector<Field> describe_build();
/// The processor, and what this process may use. Throws Error if it cannot share memory.
std::vector<Field> describe_machine();

}  // namespace ripstop
