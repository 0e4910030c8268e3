// The launcher's own standard output and error.
#pragma once

#include <string>

#include "launch/messages.h"

namespace ripstop::launch {

/// Blocks until all is written. A stream that has closed does not end the job.
void show(const Output& output);

/// A line of the launcher's own.
void say(const std::string& text);

}  // namespace ripstop::launch
