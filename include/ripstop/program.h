// The frame of a C++ program that trains.
#pragma once

#include <functional>

#include "ripstop/worker.h"

namespace ripstop {

/// Runs `program` as a worker, and returns the status for `main`. Call it once, before any thread
/// is started.
///
/// Under `ripstop run` it joins that job, reports what `program` throws, and leaves on SIGTERM.
/// Otherwise this process is the job's only worker, in the folder RIPSTOP_DIR or a new one under
/// runs/, and SIGINT or SIGTERM stop it with a checkpoint. The status is then 0 if the job has
/// finished, 3 if it was stopped, and 1 if it has failed.
int run_worker(const std::function<void(Worker&)>& program);

}  // namespace ripstop
