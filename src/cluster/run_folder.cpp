#include "cluster/run_folder.h"

#include <array>
#include <cctype>
#include <ctime>
#include <string>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {
namespace {

/// With "_" for each run of what a shell would need quoted.
std::string folder_name_for(const std::filesystem::path& program) {
  std::string name;
  for (const unsigned char letter : program.stem().string()) {
    if (letter >= 0x80 || std::isalnum(letter) != 0 || letter == '-' || letter == '_') {
      name += static_cast<char>(letter);
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  name.erase(0, name.find_first_not_of("_-"));
  name.erase(name.find_last_not_of("_-") + 1);
  return name.empty() ? "run" : name;
}

}  // namespace

std::filesystem::path new_run_folder(const std::filesystem::path& program) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> stamp{};
  std::ignore =
      std::strftime(stamp.data(), stamp.size(), "%Y%m%d-%H%M%S", ::localtime_r(&now, &local));
  const std::string base = fmt::format("runs/{}-{}", folder_name_for(program), stamp.data());
  std::error_code error;
  std::filesystem::create_directories("runs", error);
  for (int number = 1; !error || error == std::errc::file_exists; ++number) {
    std::filesystem::path folder = number == 1 ? base : fmt::format("{}-{}", base, number);
    if (std::filesystem::create_directory(folder, error)) return folder;
  }
  throw StorageError(fmt::format(
      "cannot create a run folder under {}: {}. Choose another place with `ripstop run --dir`, or "
      "without that command RIPSTOP_DIR.",
      std::filesystem::absolute("runs").string(), error.message()));
}

}  // namespace ripstop
