// Everything that the library throws on purpose. It never exits or aborts its host.
#pragma once

#include <stdexcept>

namespace ripstop {

/// Base of all expected faults. `what()` names the cause and the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or the order of calls is wrong.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// This program's model, settings or data are not those of the job that it joins or resumes.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// The run folder cannot be read, written or locked.
class StorageError : public Error {
 public:
  using Error::Error;
};

/// Stored or received bytes do not have the documented format.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// The job has failed as a whole.
class JobFailed : public Error {
 public:
  using Error::Error;
};

/// The job no longer needs this worker: it was stopped or scaled down. This is no fault, and so
/// no `Error`. The program should unwind and exit without doing what follows training.
class Dismissed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A stage of a split model has lost all its holders, so the step in progress is void. This is no
/// fault either. The program should unwind to `Job::next_step`, which restores an earlier state.
class StepVoided : public std::runtime_error {
 public:
  StepVoided() : std::runtime_error("the job returns to its last checkpoint") {}
};

}  // namespace ripstop
