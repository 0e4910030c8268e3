#include "targets.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>

namespace ripstop::fuzz {
namespace {

constexpr std::string_view kSeparator = "\n~~\n";

}  // namespace

std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& group : {network_targets(), file_targets(), federated_targets()}) {
    all.insert(all.end(), group.begin(), group.end());
  }
  return all;
}

bool accepts(const Target& target, std::string_view input) {
  try {
    target.run(input);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string joined(const Inputs& parts) {
  std::string input;
  for (const std::string& part : parts) input.append(part).append(kSeparator);
  return input;
}

Inputs parts_of(std::string_view input) {
  Inputs parts;
  for (std::size_t end = 0; (end = input.find(kSeparator)) != std::string_view::npos;) {
    parts.emplace_back(input.substr(0, end));
    input.remove_prefix(end + kSeparator.size());
  }
  return parts;
}

std::string safetensors_of(std::string_view input) {
  const std::uint64_t length = std::min(input.find('\n'), input.size());
  std::string file(reinterpret_cast<const char*>(&length), sizeof length);
  return file.append(input).erase(sizeof length + length, 1);
}

std::string without_length(std::string_view file) {
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  return std::string(file.substr(sizeof length)).insert(length, "\n");
}

void put_file(const std::filesystem::path& path, std::string_view content) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
}

}  // namespace ripstop::fuzz
