// The three kinds of record that a TensorBoard event file needs for scalars.
//
// They are encoded here because TensorBoard's own writer computes checksums in Python, and so would
// hold the interpreter lock against the coordinator's loop, or in plain Python against the script.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace ripstop::tensorboard {

struct Scalar {
  std::string tag;
  double value;
};

/// Begins a file.
std::string version_record(double time);

/// Tells readers to drop what they have from `step` on.
std::string restart_record(double time, std::uint64_t step);

std::string scalars_record(double time, std::uint64_t step, std::span<const Scalar> scalars);

}  // namespace ripstop::tensorboard
