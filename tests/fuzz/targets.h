// Every parser as a function of bytes. libFuzzer drives them, and the ordinary tests replay them.
//
// A target throws an Error to refuse its input. Anything else that comes out of it is a finding.
#pragma once

#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "ripstop/errors.h"

namespace ripstop::fuzz {

using Inputs = std::vector<std::string>;

struct Target {
  std::string name;
  void (*run)(std::string_view input);
  std::function<Inputs()> seeds;  ///< Valid inputs, none of which it refuses.
};

inline std::function<Inputs()> these(const Inputs& seeds) {
  return [seeds] { return seeds; };
}

std::vector<Target> network_targets();
std::vector<Target> file_targets();
std::vector<Target> federated_targets();
std::vector<Target> all_targets();

/// False if the target refuses the input.
bool accepts(const Target& target, std::string_view input);

/// Makes a finding of a property that does not hold.
inline void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

/// For what must work on anything that was accepted, such as reading it again.
template <class Work>
auto surely(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
}

// Several inputs in one. A mutation of one leaves the others whole, as a length prefix would not.
std::string joined(const Inputs& parts);
Inputs parts_of(std::string_view input);

// For the same reason, a file of safetensors can be given as its header, a line feed and its data.
std::string safetensors_of(std::string_view input);
std::string without_length(std::string_view file);

/// Replaces the file, and makes its folder if need be.
void put_file(const std::filesystem::path& path, std::string_view content);

}  // namespace ripstop::fuzz
